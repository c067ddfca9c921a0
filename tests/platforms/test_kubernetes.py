"""What is particular to Kubernetes. Roundpen has only its Role; `kubectl` here is the administrator."""

import json
import os
import secrets
import shlex
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import anyio
import pytest
import yaml

from roundpen import SandboxLostError, SandboxStartError, tool
from roundpen.backends.kubernetes import connector, network
from roundpen.bench import Question, run_job
from roundpen.testing import call
from tests.bench.conftest import harbor_task  # noqa: F401
from tests.bench.solvers import test_command_gateway as gateway
from tests.platforms.analysis import assert_resumes, start_and_kill
from tests.platforms.kubernetes import provider
from tests.support import model_server
from tests.support.agents import file_appears
from tests.support.cli import roundpen
from tests.support.model_server import ModelServer
from tests.support.runs import agent_of, lines_of, python, results_of
from tests.support.web import serving

ROOT = Path(__file__).parents[2]
DIAL_THE_API = "import socket; socket.create_connection(('10.88.2.1', 443), 1).close()"


def kubectl(*arguments, given=None):
    command = ["kubectl", "--context", "admin", *arguments]
    text = given and json.dumps(given)
    return subprocess.run(command, input=text, check=True, stdout=subprocess.PIPE, text=True).stdout


def create(namespace, kind, version="v1", name="test", **fields):
    given = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
    kubectl("create", "-n", namespace, "-f", "-", given=given)


async def until(condition):
    with anyio.fail_after(90):
        while not condition():
            await anyio.sleep(0.5)


def left_in(namespace):
    return kubectl("get", "pods,jobs,networkpolicies", "-n", namespace, "-o", "name").split()


@pytest.fixture
async def new_namespace():
    """Makes one with the shipped Role. Policies are ignored in one whose name starts with "lax"."""

    async def make(prefix="test", level="restricted", without=None):
        name = f"{prefix}-{secrets.token_hex(4)}"
        namespace, role, _, binding = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
        namespace["metadata"] = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        role["metadata"]["namespace"] = binding["metadata"]["namespace"] = name
        for rule in role["rules"]:
            rule["verbs"] = [each for each in rule["verbs"] if (each, *rule["resources"]) != without]
        role["rules"] = [rule for rule in role["rules"] if rule["verbs"]]
        items = [namespace, role, binding]
        kubectl("create", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": items})
        await until(lambda: kubectl("get", "serviceaccounts", "-n", name, "-o", "name"))
        return name

    return make


async def assert_refused(message, **settings):
    with pytest.raises(SandboxStartError, match=message):
        async with provider(**{"queue_timeout": 0, "start_timeout": 60, **settings}).open():
            pass


async def test_the_cluster_is_told_no_secret_and_the_pod_gets_none(new_namespace):
    namespace, secret = await new_namespace(), secrets.token_hex()
    create(namespace, "Service", name="database", spec={"ports": [{"port": 5432}]})
    async with provider(namespace=namespace, env={"KEY": secret}).open() as sandbox:
        printed = await sandbox.run_command("env; ls -R /run/secrets")
        assert secret in printed.stdout
        assert "DATABASE" not in printed.stdout
        assert "token" not in printed.stdout
        assert kubectl("logs", "-n", namespace, sandbox.details["pod"], "--all-containers") == ""
        assert secret not in kubectl("get", "pods,jobs,events", "-n", namespace, "-o", "json")
    await until(lambda: not left_in(namespace))


@pytest.mark.parametrize("moment", ["waiting", "starting", "running"])
async def test_nothing_is_left_after_a_kill(new_namespace, moment):
    namespace = await new_namespace()
    settings = {"namespace": namespace, "lifetime": 20, "cpus": 9999 if moment == "waiting" else None}
    program = f"""
import anyio
from tests.platforms.kubernetes import provider
async def main():
    async with provider(queue_timeout=600, **{settings}).open() as sandbox:
        await sandbox.run_command("sleep 25")  # longer than its lifetime
        print("running", flush=True)
        await sandbox.run_command("sleep 600")
anyio.run(main)
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE) as harness:
        try:
            await until(lambda: any(each.startswith("pod/") for each in left_in(namespace)))
            assert moment != "running" or harness.stdout.readline() == b"running\n"
        finally:
            harness.kill()
    await until(lambda: not left_in(namespace))


async def test_the_network_is_there_only_if_it_was_asked_for():
    async with provider(network="open").open() as online, provider().open() as offline:
        assert (await online.run_python(DIAL_THE_API)).error is None
        assert "timed out" in (await offline.run_python(DIAL_THE_API)).error


@pytest.mark.parametrize("setting", ["none", ["example.test"]])
async def test_a_policy_that_is_ignored_is_noticed(new_namespace, setting, monkeypatch):
    monkeypatch.setattr(network, "POLICY_WAIT", 1)
    await assert_refused("still reaches", namespace=await new_namespace("lax"), network=setting)


async def test_a_policy_that_allows_something_else_is_noticed(new_namespace):
    namespace, spec = await new_namespace(), {"podSelector": {}, "egress": [{"ports": [{"port": 8080}]}]}
    create(namespace, "NetworkPolicy", "networking.k8s.io/v1", "wide", spec=spec)
    await assert_refused("NetworkPolicy wide allows", namespace=namespace)


async def test_targets_that_never_answer_prove_nothing(monkeypatch):
    monkeypatch.setattr(network, "targets_of", lambda *_: [network.Target("a closed port", "10.88.1.1", 9)])
    await assert_refused("Cannot verify")


def test_a_pod_with_only_loopback_needs_no_policy():
    """No plug-in here makes such a pod, so the connector gets an empty network namespace."""
    command = ["unshare", "--net", sys.executable, "-I", connector.__file__]
    facts = json.loads(subprocess.check_output(command, input=b'["describe"]'))
    anyio.run(network.cut_off, None, facts)  # with no pod to make one for


async def test_the_allow_list_reaches_a_listed_host_and_no_other():
    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    def get(server):
        return "import urllib.request as u; u.urlopen('http://{}:{}').status".format(*server.server_address)

    with serving(Hello, "127.0.0.2") as listed, serving(Hello, "127.0.0.3") as unlisted:
        async with provider(network=["127.0.0.2"]).open() as sandbox:
            assert (await sandbox.run_python(get(listed))).value == "204"
            assert "403" in (await sandbox.run_python(get(unlisted))).error
            assert "timed out" in (await sandbox.run_python(DIAL_THE_API)).error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "127.0.0.1:9/missing:1"}, "cannot pull the image 127.0.0.1:9/missing:1.*refused"),
        ({"cpus": 9999}, "cannot be scheduled.*Insufficient cpu.*queue_timeout"),
        ({"runtime_class": "missing"}, 'RuntimeClass "missing" not found.*runtime_class'),
        ({"namespace": "default"}, 'cannot create resource "jobs".*deploy/kubernetes.yaml'),
        ({"root_guest": True}, "violates PodSecurity.*baseline"),
    ],
)
async def test_a_pod_that_cannot_start_says_why(settings, message):
    await assert_refused(message, **settings)


async def test_a_runtime_class_works_if_the_node_has_its_runtime():
    names = {handler: f"{handler}-{secrets.token_hex(4)}" for handler in ("runc", "absent")}
    for handler, name in names.items():
        create("default", "RuntimeClass", "node.k8s.io/v1", name, handler=handler)
    async with provider(runtime_class=names["runc"]).open() as sandbox:
        assert (await sandbox.run_command("echo hi")).stdout == "hi\n"
    await assert_refused('cannot set the pod up.*"absent"', runtime_class=names["absent"])


async def test_an_image_without_python_is_named(monkeypatch):
    monkeypatch.setattr(type(provider()), "guest_command", staticmethod(lambda: ["python3-absent"]))
    await assert_refused("has no python3")


@pytest.mark.parametrize(
    "right",
    [
        ("create", "pods"),
        ("watch", "pods"),
        ("patch", "jobs"),
        ("get", "pods/exec"),
        ("create", "networkpolicies"),
    ],
)
async def test_a_missing_right_is_named(new_namespace, right):
    namespace = await new_namespace(without=right)
    await assert_refused("{} .*{}".format(*right), namespace=namespace)
    await until(lambda: not left_in(namespace))


async def test_a_quota_is_reported_or_waited_for(new_namespace):
    namespace = await new_namespace()
    create(namespace, "ResourceQuota", spec={"hard": {"pods": "1"}})
    await until(lambda: "used" in kubectl("get", "quota", "-n", namespace, "-o", "json"))

    async def wait_for_a_turn():
        async with provider(namespace=namespace, queue_timeout=90).open() as sandbox:
            printed.append((await sandbox.run_command("echo in")).stdout)

    printed = []
    async with anyio.create_task_group() as group, provider(namespace=namespace).open():
        group.start_soon(wait_for_a_turn)
        await assert_refused("exceeded quota.*queue_timeout", namespace=namespace)
    assert printed == ["in\n"]


@pytest.mark.parametrize("cause", ["evicted", "deleted"])
async def test_a_pod_that_is_taken_away_says_so(cause):
    async def take_away():
        await file_appears(sandbox, "begun")
        path = f"/api/v1/namespaces/roundpen/pods/{(name := sandbox.details['pod'])}"
        if cause == "deleted":
            kubectl("delete", "--raw", path)
        else:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            kubectl("create", "--raw", f"{path}/eviction", "-f", "-", given=eviction)

    async with provider().open() as sandbox, anyio.create_task_group() as group:
        group.start_soon(take_away)
        with pytest.raises(SandboxLostError, match=cause):
            await sandbox.run_command("touch begun; sleep 100")


async def test_a_pod_that_the_kernel_kills_for_memory_says_so():
    """Shared memory belongs to no process, so in the end the guest itself has to go."""
    async with provider(memory_mb=64).open() as sandbox:
        with pytest.raises(SandboxLostError, match="ran out of memory"):  # noqa: PT012
            for attempt in range(20):
                await sandbox.run_command(f"head -c 400M /dev/zero >/dev/shm/{attempt}")
                await sandbox.write_file_bytes(f"/dev/shm/more-{attempt}", bytes(2**24))


def test_inside_a_cluster_the_pods_service_account_is_used(tmp_path):
    """The files and variables are those that the kubelet gives a pod."""
    token = kubectl("create", "token", "roundpen", "-n", "roundpen").strip()
    certificate = Path(os.environ["ROUNDPEN_PLATFORM_FOLDER"], "certs/apiserver.crt").read_text()
    for name, text in {"token": token, "namespace": "roundpen", "ca.crt": certificate}.items():
        (tmp_path / name).write_text(text)
    folder = "/run/secrets/kubernetes.io/serviceaccount"
    demo = [
        sys.executable,
        "-m",
        "roundpen",
        "demo",
        "--sandbox",
        "kubernetes",
        "--image",
        "roundpen-minimal",
    ]
    script = f"mount -t tmpfs none /run; mkdir -p {folder}; cp * {folder}; {shlex.join(demo)}"
    env = {"HOME": str(tmp_path), "KUBERNETES_SERVICE_HOST": "10.88.2.1", "KUBERNETES_SERVICE_PORT": "443"}
    subprocess.run(["unshare", "--mount", "sh", "-ec", script], cwd=tmp_path, env=env, check=True)
    assert "South grew fastest" in (tmp_path / "demo-output/report.md").read_text()


def test_a_run_that_began_locally_is_resumed_here(tmp_path):
    assert_resumes(start_and_kill(tmp_path), provider(), tmp_path / "out")


def test_the_command_line_moves_a_run_here(tmp_path):
    cells = [
        model_server.call("python", code=code)
        for code in ("kept = 21", "2 * kept, open('/etc/hostname').read()")
    ]
    with ModelServer([*cells, model_server.call("finish", answer="done")]) as server:
        model = ["-m", "mock", "--base-url", server.url]
        roundpen("run", "Go.", *model, "--sandbox", "local", "--max-turns", "1", cwd=tmp_path)
        [run_dir] = (tmp_path / "runs").iterdir()
        flags = ["--sandbox", "kubernetes", "--image", "roundpen-minimal", "--max-turns", "9"]
        done = roundpen("resume", run_dir, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "(42, 'roundpen-" in server.requests[-1]["messages"][-1]["content"]


def test_code_calls_a_tool(tmp_path):
    @tool
    def double(number: int) -> int:
        """Twice a number."""
        return 2 * number

    script = python("tools.double(number=21)"), call("finish", answer="done")
    agent = agent_of(*script, sandbox=provider(), tools=[double], call_from_code=True)
    assert results_of(agent.run_sync("Double it.", output_dir=tmp_path))[0].strip() == "42"


async def test_a_command_answers_a_question_through_the_gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", gateway.KEY)
    with ModelServer(["42"]) as server:
        question = Question("q", "What is 6 times 7?", "42")
        job = await run_job(question, gateway.agent_of(server), tmp_path, sandbox=provider())
    assert [(trial.status, trial.usage.calls) for trial in job.trials] == [("passed", 1)]


async def test_harbor_tasks_run_as_their_images_user(new_namespace, harbor_task, tmp_path):  # noqa: F811
    def task(name, image, user, toml=""):
        test = f'[ "$(cat /app/who) $(whoami)" = "{user} {user}" ] && pass || fail'
        harbor_task(name, image=lambda: image, solve="whoami >/app/who", test=test, toml=toml)

    task("root", "roundpen-base:local", "root")
    task("user", "roundpen-minimal", "user")
    task(
        "apart",
        "roundpen-base:local",
        "root",
        'artifacts = ["/app/who"]\n[verifier]\nenvironment_mode = "separate"',
    )
    namespace = await new_namespace(level="baseline")
    (tmp_path / "cluster.toml").write_text(f'backend = "kubernetes"\nnamespace = "{namespace}"')
    flags = ["--agent", "oracle", "--agent", "nop", "--sandbox", "cluster.toml", "-o", "job"]
    done = roundpen("bench", "tasks", *flags, cwd=tmp_path, env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    assert done.returncode == 0, done.stderr
    results = [(trial["agent"], trial["status"]) for trial in lines_of(tmp_path / "job/results.jsonl")]
    assert sorted(results) == [("nop", "failed")] * 3 + [("oracle", "passed")] * 3
