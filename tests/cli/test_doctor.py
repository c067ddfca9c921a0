from tests.support.cli import roundpen


def test_it_says_what_works_and_never_prints_a_key(tmp_path):
    done = roundpen("doctor", cwd=tmp_path, env={"OPENAI_API_KEY": "sk-secret"})
    assert done.returncode == 0
    assert "ok local sandbox Isolated by bubblewrap" in " ".join(done.stdout.split())
    assert "memory_mb:" in done.stdout
    assert ("OPENAI_API_KEY" in done.stdout, "sk-secret" in done.stdout) == (True, False)


def test_with_no_sandbox_it_fails_and_gives_the_fix(tmp_path):
    done = roundpen(
        "doctor", cwd=tmp_path, env={"PATH": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    )
    assert done.returncode == 1
    assert "install bubblewrap" in " ".join(done.stdout.split())
