import re

import pytest

from roundpen import Agent, LocalCodeExecToolProvider, ModelError, SetupError
from roundpen.bench import CommandAgent, load_tasks, run_job
from roundpen.bench.base import TrialError
from roundpen.bench.tasks.harbor.leaks import leaked_history
from roundpen.bench.tasks.harbor.verifier import _parse
from roundpen.testing import ScriptedClient, call
from tests.support.docker import base_image, derived_image, entrypoint_image, no_python_image, non_root_image
from tests.support.model_server import ModelServer

docker = pytest.mark.docker
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'


def unused_image():
    return "NeverStarted"  # no valid name, so that nothing could be pulled for it


@pytest.fixture
def run(tmp_path):
    async def run(tasks, agent="oracle", name="job", **options):
        job = await run_job(tasks, agent, tmp_path / name, **{"retries": 0, **options})
        return job.trials

    return run


def model(*script):
    return Agent(ScriptedClient(script), "model")


def test_legacy_keys_canaries_and_names_read_as_in_harbor(harbor_task):
    folder = harbor_task(
        image=unused_image,
        toml='version = "1.0"\nunknown = 1\n[task]\nname = "org/name"\n[agent]\nuser = 1000',
        environment='memory = "2G"\nstorage = "10G"\nallow_internet = false',
        files={"instruction.md": "<!-- harbor-CANARY 1 -->\n# canary 2\n\n# Title\nNo canary here.\n"},
    )
    [task] = load_tasks(folder.parent, only="name")
    environment = task.config.environment
    assert (task.id, task.prompt, task.config.agent.user) == (
        "org/name",
        "# Title\nNo canary here.\n",
        "1000",
    )
    assert (environment.memory_mb, environment.network()) == (2048, "none")
    assert "storage_mb is not enforced" in task.warnings()[0]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"toml": 'artifacts = [{source = "/x", service = "db"}]'}, "the service db"),
        ({"toml": '[[steps]]\nname = "one"'}, "steps/one/instruction.md"),
        ({"toml": '[[steps]]\nname = "a/b"'}, "steps.0.name"),
        ({"toml": 'steps = [{name = "a"}, {name = "a"}]'}, "the same name"),
        ({"environment": 'os = "windows"'}, "Windows"),
        ({"environment": 'tpu = {type = "v5", topology = "2x4"}'}, "TPUs"),
        ({"environment": 'mcp_servers = [{name = "x"}]'}, "mcp_servers"),
        ({"toml": '[verifier.environment]\ngpu_types = ["H100"]'}, "gpu_types"),
        ({"toml": '[agent]\nnetwork_mode = "public"'}, "agent.network_mode"),
        ({"toml": '[verifier]\nnetwork_mode = "public"'}, "verifier.network_mode"),
        ({"toml": '[verifier]\nenv = {A = "${HOME}"}'}, "--allow-env HOME"),
        ({"environment": 'memory = "1G"\nmemory_mb = 5'}, "memory and memory_mb disagree"),
        ({"environment": 'allowed_hosts = ["a.example"]'}, "allowed_hosts needs"),
        ({"environment": 'network_mode = "allowlist"\nallowed_hosts = ["https://a.example/"]'}, "a.example"),
        ({"environment": "cpus = -1"}, "environment.cpus"),
        ({"toml": 'artifacts = ["../x"]'}, "'..'"),
        ({"toml": "[agent"}, "not valid TOML"),
        ({"image": None}, "no environment/Dockerfile"),
        ({"files": {"tests/test.sh": "#!/bin/bash\r\n"}}, "CRLF"),
    ],
)
async def test_what_cannot_be_done_is_refused_by_name_before_anything_runs(
    harbor_task, run, tmp_path, given, named
):
    with pytest.raises(SetupError, match=re.escape(named)):
        await run(harbor_task(**{"image": unused_image, **given}))
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("reward.txt", ""),
        ("reward.txt", "nan"),
        ("reward.txt", "1\n1"),
        ("reward.json", "{}"),
        ("reward.json", "1"),
    ]
    + [("reward.json", f'{{"reward": {value}}}') for value in ("NaN", '"1"', "1e999", "null")],
)
def test_a_reward_that_is_no_finite_number_is_an_error(name, text):
    with pytest.raises(TrialError, match="finite"):
        _parse(name, text)


def test_a_task_that_shows_its_solution_or_a_history_is_warned_of(harbor_task):
    files = {"environment/x.sh": "#!/bin/bash\nanswer\n", "environment/repo/.git/HEAD": ""}
    [task] = load_tasks(harbor_task(image=unused_image, solve="answer", files=files))
    assert sorted(warning.split()[1] for warning in task.warnings()) == [
        "environment/repo/.git",
        "environment/x.sh",
    ]


async def test_a_commit_past_head_is_warned_of():
    commit = "git -c user.name=x -c user.email=x@example.com commit -q --allow-empty -m"
    async with LocalCodeExecToolProvider().open() as sandbox:
        assert (await sandbox.run_command(f"git init -q && {commit} one && {commit} answer")).exit_code == 0
        assert await leaked_history(sandbox) is None
        await sandbox.run_command("git reset -q --hard HEAD~")
        assert "past HEAD (1)" in await leaked_history(sandbox)


@docker
async def test_failures_of_infrastructure_are_errors_by_phase_and_only_the_tests_count_as_zero(
    harbor_task, tmp_path
):
    harbor_task("a-pass")
    harbor_task("b-wrong", test="fail; echo PASSED; exit 0")
    harbor_task("c-build", image=None, files={"environment/Dockerfile": f"FROM {base_image()}\nNONSENSE"})
    harbor_task("d-down")
    harbor_task("e-silent", test="echo 1 passed")
    harbor_task("f-sick", environment='healthcheck = {command = "false", retries = 2, interval_sec = 0}')
    harbor_task("g-slow", toml="[verifier]\ntimeout_sec = 0.2", test="pass; sleep 30")
    agent = model(lambda request: ModelError("503") if "down" in request.messages[1].content else "Done.")
    job = await run_job(tmp_path / "tasks", agent, tmp_path / "job", retries=0)
    assert [trial.phase or trial.status for trial in job.trials] == (
        ["passed", "failed", "build", "agent", "verify", "setup", "verify"]
    )
    assert "wrote no reward to /logs/verifier. 1 passed" in job.trials[4].error
    assert [trial.task for trial in job.trials if trial.counts_as == 0] == ["e-silent", "g-slow"]
    assert (job.summary().mean_reward, job.summary().tasks, job.summary().errors) == (0.25, 4, 5)


@docker
async def test_a_task_gets_its_users_limits_variables_files_and_artifacts(
    harbor_task, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHARED", "shared")
    monkeypatch.setenv("PRIVATE", "private")
    task = harbor_task(
        image=non_root_image,
        toml="""artifacts = ["seen", {source = "/app/out", destination = "kept", exclude = ["*.tmp"]}, "/nowhere"]
            agent = {user = "root"}
            solution = {env = {S = "s"}}
            verifier = {env = {V = "v"}, collect = [{command = "whoami >/logs/artifacts/hook"}]}""",
        environment="""memory_mb = 256
            cpus = 0.5
            env = {A = "${SHARED}", B = "${PRIVATE:-default}"}
            healthcheck = {command = "test -f given.txt"}""",
        solve="""mkdir out; touch out/a out/b.tmp; chown 7 out/a && chroot / true || exit
            memory=$(cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null)
            echo $(whoami) $PWD $A $B $S $V $(cat given.txt) $memory $(ls /sys/class/net) >seen""",
        test="""echo $(whoami) $PWD $V $S $(ls /tests); pass
            echo '{"reward": 0.5, "style": 1}' >/logs/verifier/reward.json; exit 3""",
        files={"environment/given.txt": "given", "tests/notes.md": "", ".harborignore": "*.md"},
    )
    [trial] = await run(task, allow_env=["SHARED"])
    folder = tmp_path / "job" / trial.path
    assert (trial.status, trial.reward, trial.rewards) == ("failed", 0.5, {"reward": 0.5, "style": 1})
    assert (folder / "collected/app/seen").read_text() == f"root /app shared default s given {2**28} lo\n"
    assert (folder / "collected/logs/artifacts/hook").read_text() == "app\n"
    assert [path.name for path in (folder / "collected/kept").iterdir()] == ["a"]
    assert (folder / "verifier/test-stdout.txt").read_text() == "app /app v test.sh\n"


@docker
async def test_the_key_of_a_tasks_tests_is_needed_first_and_is_not_stored(harbor_task, tmp_path, monkeypatch):
    task = harbor_task(toml='verifier = {env = {KEY = "${JUDGE_KEY}"}}', test="echo $KEY; pass")
    agent, options = Agent(client := ScriptedClient(["Done."]), "model"), {"allow_env": ["JUDGE_KEY"]}
    [trial] = (await run_job(task, agent, tmp_path / "unset", **options)).trials
    assert (trial.cause, len(client.requests)) == ("setup", 0)

    monkeypatch.setenv("JUDGE_KEY", "sk-judge-0123456789")
    [trial] = (await run_job(task, agent, tmp_path / "set", **options)).trials
    assert (tmp_path / "set" / trial.path / "verifier/test-stdout.txt").read_text() == "[key]\n"


async def test_an_engine_that_is_down_is_named_once(harbor_task, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    tasks = [harbor_task(name, image=lambda: "unused") for name in "ab"]
    with pytest.raises(SetupError, match=r"\ACannot run a\. .*Docker.*\Z"):
        await run_job(tasks, "nop", tmp_path / "job")


@docker
async def test_an_allowlist_lets_a_task_reach_the_listed_host_alone(harbor_task, run):
    with ModelServer(models=["reached"]) as server:
        fetch = (
            f"python3 -c 'import urllib.request as web; print(web.urlopen(\"{server.url}/models\").read())'"
        )
        tasks = [
            harbor_task(name, environment=f'network_mode = "allowlist"\nallowed_hosts = ["{host}"]')
            for name, host in (("listed", "127.0.0.1"), ("unlisted", "127.0.0.2"))
        ]
        listed, unlisted = await run(tasks, CommandAgent(f"no_proxy= NO_PROXY= {fetch} 2>&1"))
    assert "reached" in listed.answer
    assert "403" in unlisted.answer


@docker
async def test_an_entrypoint_runs_and_an_image_needs_neither_python_nor_bash(harbor_task, run):
    plain_sh = {"tests/test.sh": "#!/bin/sh\necho 1 >/logs/verifier/reward.txt"}
    tasks = [
        harbor_task("entered", image=entrypoint_image, test="[ -e /tmp/entered ] && pass"),
        harbor_task("busybox", image=no_python_image, files=plain_sh),
    ]
    assert [trial.error or trial.status for trial in await run(tasks, "nop")] == ["passed"] * 2


@docker
async def test_an_agent_out_of_time_is_graded_and_hands_the_verifier_none_of_its_shell(harbor_task, run):
    task = harbor_task(toml="[agent]\ntimeout_sec = 3", test='[ -e done ] && [ -z "$LEAK" ] && pass || fail')
    agent = model(call("shell", command="touch done; export LEAK=1; cd /"), call("shell", command="sleep 60"))
    trials = await run(task, [agent, CommandAgent("touch done; sleep 60")])
    assert [(trial.ending, trial.status) for trial in trials] == [("timeout", "passed")] * 2


@docker
async def test_a_service_from_the_call_that_ran_out_of_time_lasts_through_the_tests(harbor_task, run):
    late = "setsid nohup sleep 600 & echo $! >service; sh -c 'echo $$ >agent; exec sleep 600'"
    test = "kill -0 $(cat service) && [ -s agent ] && ! kill -0 $(cat agent) && pass || fail"
    task = harbor_task(toml="[agent]\ntimeout_sec = 3", solve=late, test=test)
    trials = await run(task, ["oracle", CommandAgent(late), model(call("shell", command=late))])
    assert [(trial.ending, trial.status) for trial in trials] == [("timeout", "passed")] * 3


@docker
async def test_the_tests_get_the_images_variables_and_the_tasks_and_no_others(harbor_task, run, tmp_path):
    task = harbor_task(
        image=lambda: derived_image("ENV TERM=xterm COLUMNS=80 LANG=C"),
        toml="verifier = {env = {V = 'v'}}",
        environment="env = {E = 'e'}",
        test="env; pass",
    )
    [trial] = await run(task, "nop")
    lines = (tmp_path / "job" / trial.path / "verifier/test-stdout.txt").read_text().splitlines()
    seen = dict(line.split("=", 1) for line in lines)
    usual = {"HOME", "HOSTNAME", "OLDPWD", "PATH", "PWD", "SHLVL", "_"}
    assert {name: seen[name] for name in seen.keys() - usual} == {
        "TERM": "xterm",
        "COLUMNS": "80",
        "LANG": "C",
        "E": "e",
        "V": "v",
    }


@docker
async def test_the_prompt_lists_the_skills_and_mcp_servers_of_the_container(harbor_task, run):
    task = harbor_task(
        environment="""skills_dir = "/app/skills"
            mcp_servers = [{name = "shop", transport = "streamable-http", url = "http://shop:8000/mcp"}]""",
        files={
            "environment/skills/dates/SKILL.md": "\ufeff---\r\ndescription: Read odd dates.\r\n---\r\nDay first.",
            "environment/skills/bare/SKILL.md": "No front matter.",
        },
    )
    [trial] = await run(task, CommandAgent("cat"))
    assert [line for line in trial.answer.splitlines() if line.startswith("- ")] == [
        "- bare (/app/skills/bare/SKILL.md)",
        "- dates (/app/skills/dates/SKILL.md): Read odd dates.",
        "- shop: streamable-http, at http://shop:8000/mcp",
    ]
    assert "bare/SKILL.md is listed with no description" in trial.warnings[0]


@docker
async def test_services_last_through_shared_grading_and_not_through_strict(harbor_task, run):
    connect = "(: </dev/tcp/127.0.0.1/8000) 2>/dev/null"
    task = harbor_task(test=f"{connect} && pass || fail")
    serve = f"python3 -m http.server -b 127.0.0.1 8000 & until {connect}; do sleep 0.05; done"
    [shared] = await run(task, agent := model(call("shell", command=serve), "Done."))
    [strict] = await run(task, agent, "strict", strict=True)
    assert [(trial.grading, trial.reward) for trial in (shared, strict)] == [("shared", 1), ("strict", 0)]


@docker
async def test_an_agent_cannot_write_its_own_reward(harbor_task, run):
    forge = """echo 1 >/logs/verifier/reward.txt; echo '{"reward": 1}' >/logs/verifier/reward.json"""
    # The forging loop holds a lock, so the tests can wait until it has either forged a reward or been ended.
    persists = {
        "solve": f"exec 9>/tmp/lock; flock 9; while :; do {forge}; sleep 0.01; done 2>/dev/null &",
        "test": "fail; until flock -n /tmp/lock true || [ -s /logs/verifier/reward.json ]; do sleep 0.01; done",
    }
    tasks = [
        harbor_task("loop", **persists),
        harbor_task("once", solve=forge, test="fail"),
        harbor_task("strict", toml='metadata = {grading = "strict"}', **persists),
        harbor_task("apart", toml=SEPARATE, **persists),
    ]
    loop, *others = await run(tasks)
    # The forgery is real, and shared grading is open to it, unless it reads a reward that is half written.
    assert loop.reward == 1 or loop.grading == "forfeit"
    assert [(trial.grading, trial.reward) for trial in others] == [
        ("shared", 0),
        ("strict", 0),
        ("separate", 0),
    ]


@docker
async def test_files_that_the_agent_leaves_do_not_steer_strict_tests(harbor_task, run):
    planted = (
        "/conftest.py /pytest.ini /tests/conftest.py /app/conftest.py /app/deep/conftest.py /app/pytest.py"
    )
    task = harbor_task(
        solve=f"mkdir /tests deep; touch {planted} work.py /tests/test.sh; echo forged >own/conftest.py",
        test=f'[ "$(ls {planted} work.py 2>/dev/null) $(cat own/conftest.py)" = "work.py own" ] && pass || fail',
        files={"environment/own/conftest.py": "own"},
    )
    [trial] = await run(task, strict=True)
    assert trial.status == "passed"
    assert "/app/conftest.py" in trial.warnings[0]


@docker
async def test_a_hook_in_the_images_own_tests_folder_does_not_steer_strict_tests(harbor_task, run):
    task = harbor_task(
        image=None,
        solve="touch /tests/conftest.py",
        test="[ -e /tests/data ] && [ ! -e /tests/conftest.py ] && pass || fail",
        files={"environment/Dockerfile": f"FROM {base_image()}\nRUN mkdir /tests && touch /tests/data"},
    )
    [trial] = await run(task, strict=True)
    assert (trial.error, trial.status) == (None, "passed")


@docker
async def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(harbor_task, run):
    test = (
        '#!/bin/bash\n[ "$(ls /app /app/out | xargs)" = "/app: out /app/out: inner run" ] && /app/out/inner'
    )
    files = {
        "tests/test.sh": test + " && [ -e /built ] && echo 1 >/logs/verifier/reward.txt",
        "tests/Dockerfile": f"FROM {base_image()}\nCOPY test.sh /tests/\nRUN chmod +x /tests/test.sh && touch /built",
    }
    solve = (
        "mkdir out; touch other; cp /bin/true out/run; ln -s run out/inner; ln -s /tests/test.sh out/cheat"
    )
    [trial] = await run(harbor_task(toml=f'artifacts = ["/app/out"]\n{SEPARATE}', solve=solve, files=files))
    assert (trial.error, trial.grading, trial.reward) == (None, "separate", 1)


@docker
async def test_neither_tests_nor_solutions_are_there_for_the_agent_to_find(harbor_task, run):
    task = harbor_task(
        test="pass # marker-7f3", solve="# marker-7f3", files={"environment/clue": "marker-7f3"}
    )
    search = "grep -rls 'marker-7f[3]' /app /tests /solution /logs /tmp /root /home /mnt /opt; ls -d /tests /solution"
    [trial] = await run(task, CommandAgent(search))
    assert (trial.answer, trial.status) == ("/app/clue", "passed")
