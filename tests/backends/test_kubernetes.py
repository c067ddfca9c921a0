"""What can be told without a cluster. tests/platforms has the rest."""

import json
import socket
import sys
import threading

import pytest

from roundpen import KubernetesCodeExecToolProvider, SetupError, load_sandbox
from roundpen.backends.kubernetes import connector, network, status
from roundpen.backends.kubernetes.api import ApiError, describe_refusal, open_api
from roundpen.bench.tasks.harbor.config import Environment
from roundpen.bench.tasks.harbor.pods import pod_for
from roundpen.runs.trust import sandbox_concerns


def spec_of(**settings):
    return KubernetesCodeExecToolProvider(**settings)._pod_settings().spec()


def test_a_pod_is_restricted_and_holds_no_secret():
    spec = spec_of(env={"KEY": "s3cret"}, runtime_class="gvisor", memory_mb=512, cpus=0.5, user="7:8")
    assert "s3cret" not in json.dumps(spec)
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)
    assert spec["runtimeClassName"] == "gvisor"
    for container in spec["containers"]:
        assert container["securityContext"] == {
            "runAsNonRoot": True,
            "runAsUser": 7,
            "runAsGroup": 8,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    assert spec["containers"][-1]["resources"] == {
        "requests": {"cpu": "500m", "memory": "512Mi"},
        "limits": {"cpu": "500m", "memory": "768Mi"},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user": "root"}, "root_guest"),
        ({"user": 0}, "root_guest"),
        ({"namespace": "../other"}, "namespace must"),
        ({"image": ""}, "image must"),
        ({"workdir": "app"}, "absolute"),
        ({"lifetime": 1}, "lifetime"),
        ({"mounts": ["."]}, "cannot enforce mounts"),
        ({"packages": ["duckdb"]}, "cannot install"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        load_sandbox("kubernetes", **settings)


def test_a_profile_has_a_table_for_it():
    provider = load_sandbox("data", backend="kubernetes", namespace="team")
    assert (provider.image, provider.namespace, provider.network) == ("roundpen-data", "team", "none")


def test_someone_elses_run_needs_consent_to_use_a_cluster():
    settings = {"backend": "kubernetes", "namespace": "kube-system", "context": "production"}
    assert [key for key, _ in sandbox_concerns(settings)] == [f"sandbox.{key}" for key in settings]


@pytest.mark.parametrize(
    ("cluster", "environment", "message"),
    [
        ({}, {}, "builds no image"),
        ({}, {"docker_image": "a", "gpus": 1}, "gpus"),
        ({"network": "open"}, {"docker_image": "a"}, "cannot set network"),
        ({"memory_mb": 1}, {"docker_image": "a"}, "cannot set memory_mb"),
    ],
)
def test_a_harbor_task_is_refused_where_a_setting_would_be_lost(cluster, environment, message):
    with pytest.raises(SetupError, match=message):
        pod_for(KubernetesCodeExecToolProvider(**cluster), Environment(**environment), "none", None, {})


def container(**state):
    return {"containerStatuses": [{"image": "app:1", "state": state}]}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (container(waiting={"reason": "ErrImagePull", "message": "denied"}), "pull the image app:1: denied"),
        (container(waiting={"reason": "CreateContainerError", "message": "no"}), "cannot start: no"),
        (container(terminated={"reason": "OOMKilled", "exitCode": 137}), "Raise memory_mb"),
        (container(terminated={"exitCode": 0}), "connection to the pod was dropped"),
        (container(terminated={"exitCode": 3, "message": "bye"}), "status 3. bye"),
        ({"reason": "Evicted", "message": "The node was low on disk."}, "low on disk (Evicted)"),
    ],
)
def test_a_pods_end_is_explained(given, words):
    assert words in status.failure({"status": given})


def test_a_pod_on_its_way_has_not_failed():
    assert status.failure({"status": container(waiting={"reason": "ContainerCreating"})}) is None
    throttled = container(waiting={"reason": "ErrImagePull", "message": "pull QPS exceeded"})
    assert status.failure({"status": throttled}) is None


def test_a_refusal_is_shown_as_text_whoever_sent_it():
    assert describe_refusal('{"message": "must specify limits.cpu"}').endswith("Set cpus and memory_mb.")
    assert "\x1b" not in str(ApiError(describe_refusal("<h1>Bad gateway\x1b[2J")))


@pytest.mark.parametrize(("search", "count"), [("team.svc.cluster.local", 4), ("example.org", 2)])
def test_only_the_clusters_own_resolver_is_probed(search, count):
    facts = {"service": ["10.0.0.1", "443"], "resolver": f"search {search}\nnameserver 10.0.0.10\n"}
    addresses = [target.address for target in network.targets_of(facts, "10.1.0.1")]
    assert addresses == ["10.1.0.1", "10.0.0.1", "10.0.0.10", "10.0.0.10"][:count]


@pytest.mark.parametrize(
    ("selector", "covers"),
    [
        ({}, True),
        ({"matchLabels": {"app": "ours"}}, True),
        ({"matchLabels": {"app": "web"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["web"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "Exists"}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}, False),
    ],
)
def test_another_policy_counts_if_it_covers_the_pod_and_allows_something(selector, covers):
    assert (
        network.allows_egress({"spec": {"podSelector": selector, "egress": [{}]}}, {"app": "ours"}) == covers
    )
    assert not network.allows_egress({"spec": {"podSelector": selector}}, {"app": "ours"})


def test_only_an_answer_counts_as_reached():
    def echo():
        udp.sendto(*udp.recvfrom(99))

    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = [(*closed.getsockname(), protocol) for protocol in ("tcp", "udp")]
        assert connector.probe(refusing, 30) is None
        assert connector.probe([*refusing, (*tcp.getsockname(), "tcp")], 30) == 2
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        threading.Thread(target=echo).start()
        assert connector.probe([(*udp.getsockname(), "udp")], 30) == 0


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    def write(*texts):
        for index, text in enumerate(texts):
            (tmp_path / str(index)).write_text(text)
        monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / str(i)) for i in range(len(texts) or 1)))

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return write


def config_for(name, port=9):
    return f"""
current-context: {name}
clusters: [{{name: {name}, cluster: {{server: "http://127.0.0.1:{port}"}}}}]
contexts: [{{name: {name}, context: {{cluster: {name}, namespace: {name}}}}}]
"""


async def test_of_several_kubeconfigs_the_first_names_the_context(kubeconfig):
    kubeconfig(config_for("first"), config_for("second"))
    async with open_api(None, None) as default, open_api("second", None) as named:
        assert (default.namespace, named.namespace) == ("first", "second")


@pytest.mark.parametrize(
    ("texts", "context", "message"),
    [
        ([], None, "no kubeconfig"),
        ([""], None, "Cannot use the kubeconfig"),
        (["token: s3cret: ["], None, r"not valid YAML\.$"),
        ([config_for("a")], "b", "name b"),
    ],
)
async def test_a_kubeconfig_that_cannot_be_used_is_named(kubeconfig, texts, context, message):
    kubeconfig(*texts)
    with pytest.raises(SetupError, match=message):
        await KubernetesCodeExecToolProvider(context=context).prepare()


async def test_a_cluster_that_is_down_is_named(kubeconfig):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        kubeconfig(config_for("a", closed.getsockname()[1]))
        with pytest.raises(SetupError, match=r"Cannot talk to Kubernetes at http://127\.0\.0\.1"):
            async with KubernetesCodeExecToolProvider().open():
                pass


async def test_the_extra_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes.aio", None)
    with pytest.raises(SetupError, match=r"roundpen\[kubernetes\]"):
        await KubernetesCodeExecToolProvider().prepare()
