"""Tasks with a Compose file, through the real Compose program."""

import re
import secrets

import pytest

from roundpen import DockerCodeExecToolProvider, SetupError
from roundpen.backends.docker.compose.program import find_compose
from roundpen.backends.docker.compose.project import _with_guest
from roundpen.backends.docker.launcher import VOLUME
from roundpen.bench import CommandAgent, load_tasks, run_job
from roundpen.bench.base import JobOptions
from tests.support.docker import base_image, engine, needs_compose, no_python_image
from tests.support.model_server import ModelServer
from tests.support.waiting import until

docker = pytest.mark.docker


@pytest.fixture
def compose_task(harbor_task):
    """Writes a task. In its Compose file, BASE stands for the base image."""
    needs_compose()

    def write(compose, *, files=(), **given):
        compose = compose.replace("BASE", base_image()) if "BASE" in compose else compose
        return harbor_task(files={"environment/docker-compose.yaml": compose, **dict(files)}, **given)

    return write


@pytest.fixture
def resolved(compose_task):
    """Gives the config that a task would be started with. It needs no engine."""

    def resolve(compose, *, files=(), environment="", **options):
        [task] = load_tasks(
            compose_task(compose, files=files, environment=environment, image=lambda: "Unused")
        )
        return task._environments()[0].resolve(JobOptions(**options))[0]

    return resolve


def db(settings, top=""):
    return f"services:\n  db: {{image: Unused, {settings}}}\n{top}"


def left_behind(label):
    with engine() as client:
        api, filters = client.api, {"label": label}
        volumes = api.volumes(filters=filters)["Volumes"] or []
        return api.containers(all=True, filters=filters) + api.networks(filters=filters) + volumes


@pytest.mark.parametrize(
    ("compose", "word"),
    [
        (db("privileged: true"), "privileged"),
        (db("<<: *more").replace("services", "x-more: &more {cap_add: [SYS_ADMIN]}\nservices"), "cap_add"),
        (db("pid: host"), "pid"),
        (db("network_mode: host"), "network_mode"),
        (db("network_mode: bridged-lan"), "network_mode"),
        (db("devices: [/dev/null]"), "devices"),
        (db("security_opt: ['seccomp:unconfined']"), "security_opt"),
        (db("volumes_from: ['container:other']"), "volumes_from"),
        (db("volumes: ['HOST:/h:ro']"), "HOST"),
        (db("volumes: ['./link:/h:ro']"), "HOST"),
        (db("volumes: ['.:/own']"), "writable"),
        (
            db("volumes: ['data:/d']", "volumes: {data: {driver_opts: {o: bind, device: HOST}}}"),
            "volumes.driver_opts",
        ),
        (db("networks: [lan]", "networks: {lan: {external: true}}"), "networks.external"),
        (db("secrets: [key]", "secrets: {key: {file: HOST/vars}}"), "HOST/vars"),
        (db("env_file: [{path: HOST/vars}]"), "HOST/vars"),
        (db("env_file: '${CONTEXT_DIR}/link/vars'"), "env_file"),
        (db("extends: {file: inner/base.yaml, service: base}"), "HOST/vars"),
        ("include: [HOST/other.yaml]", "HOST/other.yaml"),
        (db("build: {context: HOST}"), "HOST"),
    ],
)
def test_what_reaches_the_host_needs_consent_by_name(resolved, tmp_path, compose, word):
    (host := tmp_path / "host").mkdir()
    (host / "vars").write_text("KEY=value\n")
    (host / "other.yaml").write_text(db("init: true"))
    (tmp_path / "tasks/task/environment").mkdir(parents=True)
    (tmp_path / "tasks/task/environment/link").symlink_to(host)
    compose, word = (each.replace("HOST", str(host)) for each in (compose, word))
    given = {
        "files": {"environment/inner/base.yaml": "services: {base: {env_file: ../link/vars}}"},
        "environment": 'network_mode = "public"',
    }
    with pytest.raises(SetupError, match=rf"pass --allow-compose {re.escape(word)}\.$"):
        resolved(compose, **given)
    assert "db" in resolved(compose, **given, allow_compose=[word])["services"]


@pytest.mark.parametrize(
    "compose",
    [
        db("environment: {A: 'x${TOKEN}'}"),
        db("environment: {A: '${TOKEN:?}'}"),
        db("environment: [TOKEN]"),
        db("secrets: [key]", "secrets: {key: {environment: TOKEN}}"),
    ],
)
def test_a_host_variable_needs_consent(resolved, monkeypatch, compose):
    monkeypatch.setenv("TOKEN", "secret")
    with pytest.raises(SetupError, match=r"pass --allow-env TOKEN\.$"):
        resolved(compose)
    assert "db" in resolved(compose, allow_env=["TOKEN"])["services"]


def test_a_file_sees_the_tasks_variables_and_no_others(resolved, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    config = resolved(
        db("environment: {A: '${TOKEN:-none} ${PATH:-none} $$HOME', B: '${OWN} ${FILED}'}, env_file: more"),
        files={"environment/.env": "FILED=filed", "environment/more": "C=c"},
        environment="""env = {OWN = '''a"$b\\n\nc'''}""",
    )
    assert config["services"]["db"]["environment"] == {
        "A": "none none $HOME",
        "B": 'a"$b\\n\nc filed',
        "C": "c",
    }


@pytest.mark.parametrize(
    ("compose", "named"),
    [
        (db("network_mode: bridge"), "would get round the task's network_mode"),
        (
            db("networks: [lan]", "networks: {lan: {external: true}}"),
            "would get round the task's network_mode",
        ),
        (db("depends_on: [absent]"), "Compose cannot read .*absent"),
        ("services: [", "not valid YAML"),
    ],
)
def test_what_consent_cannot_mend_is_refused(resolved, compose, named):
    with pytest.raises(SetupError, match=named):
        resolved(compose, allow_compose=["networks.external"])


def test_unless_a_task_is_public_none_of_its_networks_leads_anywhere(resolved):
    compose = db("networks: [back], dns: [192.0.2.1]", "networks: {back: {internal: false}}")
    closed, public = resolved(compose), resolved(compose, environment='network_mode = "public"')
    for network in (closed["networks"]["default"], closed["networks"]["back"]):
        assert network["internal"]
        assert network["driver_opts"] == {"com.docker.network.bridge.inhibit_ipv4": "true"}
    assert (closed["services"]["db"]["dns"], public["services"]["db"]["dns"]) == (
        ["127.0.0.1"],
        ["192.0.2.1"],
    )
    assert not any(network.get("internal") for network in public["networks"].values())


def test_no_service_can_mount_the_python_that_sandboxes_share(resolved):
    config = resolved(db(f"volumes: ['{VOLUME}:/python']", f"volumes: {{{VOLUME}: {{}}}}"))
    volumes = _with_guest(config, "main", "Unused", DockerCodeExecToolProvider())["volumes"]
    assert volumes[VOLUME].keys() == {"labels"}


def test_a_missing_or_old_compose_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    with pytest.raises(SetupError, match=r"Compose 2\.17 or later, and none is installed"):
        find_compose()
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "docker-compose").write_text("#!/bin/sh\necho 1.29.2\n")
    (tmp_path / "docker-compose").chmod(0o755)
    with pytest.raises(SetupError, match=r"docker-compose is version 1\.29\.2"):
        find_compose()


SERVICES = """
services:
  main:
    user: nobody
    environment: [PRICE=$$5]
    command: [sh, -c, 'whoami >/tmp/up; sleep 600']
    healthcheck: {test: 'test -s /tmp/up', interval: 100ms, retries: 600}
    depends_on: {web: {condition: service_healthy}}
  seed:
    image: BASE
    volumes: ['data:/data', './seed.txt:/seed.txt:ro']
    command: sh -c 'cat /seed.txt >>/data/page'
  web:
    build: {context: web, args: {PORT: 8000}}
    container_name: shop
    ports: ['8000:8000']
    volumes: ['data:/data']
    depends_on: {seed: {condition: service_completed_successfully}}
    healthcheck: {test: [CMD, bash, -c, ': </dev/tcp/127.0.0.1/8000'], interval: 100ms, retries: 600}
volumes: {data: {name: fixed}}
"""
WEB = "ARG PORT\nENV PORT=$PORT\nCMD python3 -m http.server -d /data $PORT 2>/requests\n"
FETCH = """python3 -c 'import urllib.request as web; print(web.urlopen("http://shop:8000/page").read().decode())'"""


@docker
async def test_an_agent_works_beside_sidecars_whose_files_reach_a_separate_verifier(compose_task, tmp_path):
    task = compose_task(
        SERVICES,
        environment='network_mode = "allowlist"\nallowed_hosts = ["unused.example"]\nmemory_mb = 256',
        toml="""artifacts = [{source = "/report", service = "web", exclude = ["*.tmp"]}]
            [verifier]
            environment = {network_mode = "no-network"}
            [[verifier.collect]]
            service = "web"
            command = "mkdir /report; touch /report/a.tmp; grep -c page /requests >/report/seen"
            [[verifier.collect]]
            service = "seed"
            command = "true" """,
        files={
            "environment/web/Dockerfile": f"FROM {base_image()}\n{WEB}",
            "environment/seed.txt": "seeded",
            "tests/Dockerfile": f"FROM {base_image()}\nCOPY --chmod=755 test.sh /tests/",
        },
        test='[ "$(ls /report) $(cat /report/seen)" = "seen 1" ] && pass || fail',
    )
    agent = CommandAgent(f"echo $(whoami) $(cat /tmp/up) $PRICE $({FETCH}); kill -9 -1")
    job = await run_job(task, agent, tmp_path / "job", retries=0)
    [trial] = job.trials
    assert (trial.error, trial.status, trial.answer) == (None, "passed", "nobody nobody $5 seeded")
    assert [warning.split(":")[0] for warning in trial.warnings] == [
        "The collect hook `true` did not run in seed"
    ]
    assert (job.path / trial.path / "collected/services/web/report/seen").read_text() == "1\n"


@docker
async def test_the_agent_waits_for_the_entrypoint_of_main(compose_task, tmp_path):
    entrypoint = """[sh, -c, 'sleep 1; touch /tmp/entered; exec "$$@"', sh]"""
    task = compose_task(f"services: {{main: {{network_mode: none, entrypoint: {entrypoint}}}}}")
    [trial] = (await run_job(task, CommandAgent("ls /tmp/entered"), tmp_path / "job", retries=0)).trials
    assert (trial.error, trial.answer) == (None, "/tmp/entered")


@docker
async def test_the_gateway_serves_main_beside_an_allow_list(compose_task, tmp_path):
    task = compose_task(
        "services: {main: {user: nobody}}",
        environment='network_mode = "allowlist"\nallowed_hosts = ["unused.example"]',
    )
    ask = """python3 -c 'import sys, urllib.request as web
print(web.urlopen(sys.argv[1], sys.argv[2].encode()).status)' $OPENAI_BASE_URL/chat/completions"""
    body = '{"messages": [{"role": "user", "content": "Hello."}]}'
    with ModelServer(["Yes."]) as server:
        agent = CommandAgent(f"{ask} '{body}'", model={"name": "real", "base_url": server.url})
        [trial] = (await run_job(task, agent, tmp_path / "job", retries=0)).trials
    assert (trial.error, trial.answer, trial.usage.calls) == (None, "200", 1)


@docker
async def test_a_start_that_fails_says_why_and_leaves_nothing(compose_task, tmp_path):
    label = f"test={secrets.token_hex(4)}"
    sick = f"""services:
      main: {{depends_on: {{db: {{condition: service_healthy}}}}}}
      db: {{image: BASE, labels: [{label}], command: sleep 600, healthcheck: {{test: 'false', interval: 10ms}}}}
    """
    ended = f"services: {{main: {{labels: [{label}], command: 'ls /absent'}}}}"
    tasks = [compose_task(sick, name="sick"), compose_task(ended, name="ended", image=no_python_image)]
    job = await run_job(tasks, "nop", tmp_path / "job", retries=0)
    errors = {trial.task: trial.error for trial in job.trials}
    assert re.search("db-1 is unhealthy", errors["sick"])
    assert re.search("`ls /absent` exited with 1.*No such file", errors["ended"])
    assert not left_behind(label)


@docker
async def test_nothing_is_left_after_the_harness_is_killed(compose_task, roundpen):
    label = f"test={secrets.token_hex(4)}"
    task = compose_task(
        f"""services:
          db: {{image: BASE, labels: [{label}], command: sleep 600, restart: always, volumes: ['data:/data']}}
        """.rstrip()
        + f"\nvolumes: {{data: {{labels: [{label}]}}}}\nnetworks: {{default: {{labels: [{label}]}}}}"
    )
    with roundpen("bench", task, "--command", "sleep 600", "-o", "job", start=True) as process:
        try:
            await until(lambda: any(each.get("State") == "running" for each in left_behind(label)))
            assert len(left_behind(label)) == 3
        finally:
            process.kill()
    await until(lambda: not left_behind(label))
