"""Dockerfiles that need BuildKit are built as `docker build` builds them, or refused."""

import os
import secrets
from types import SimpleNamespace

import pytest

from roundpen import DockerCodeExecToolProvider, SetupError
from roundpen.backends.docker.dockerfile import Dockerfile
from tests.support.docker import base_image, engine


def docker_version(api, version, name="Engine"):
    return SimpleNamespace(api_version=api, version=lambda: {"Version": version, "Components": [name]})


OLD, CURRENT = docker_version("1.41", "20.10.24"), docker_version("1.51", "28.5.2")
HEREDOCS = "RUN <<EOF\necho a >/a\nEOF\nRUN cat >/b <<EOF\nb\nEOF\nCOPY <<EOF /c\nc\nEOF\n"


@pytest.fixture
def output_of(tmp_path):
    """Builds a Dockerfile, and runs a command in its image."""

    async def run(dockerfile, command):
        (tmp_path / "Dockerfile").write_text(f"{dockerfile}\nLABEL test={secrets.token_hex(4)}\n")
        provider = DockerCodeExecToolProvider(dockerfile=tmp_path)
        async with provider.open() as sandbox:
            output = (await sandbox.run_command(command)).stdout
        with engine() as client:
            client.api.remove_image(sandbox.details["image"])
        return output

    return run


@pytest.mark.parametrize(
    ("lines", "number"),
    [
        ("RUN <<EOF\necho made >/made\nEOF", 3),
        ("RUN cat >/made <<-'END'\r\n\ttext\r\n\tEND\r", 3),
        ("run true && \\\n  python3 - << PY\nprint(1)\nPY", 4),
        ("COPY --chown=a \\\n  # note\n  --link a /a", 3),
        ("COPY --chmod=u+x a /a", 3),
        ("RUN --network=none true", 3),
    ],
)
def test_syntax_that_an_old_engine_lacks_is_refused_with_its_line(lines, number):
    dockerfile = Dockerfile("Dockerfile", f"FROM base\n# RUN <<EOF\n{lines}\n")
    with pytest.raises(SetupError, match=rf"Dockerfile, line {number} .* is 20\.10\.24\. Upgrade"):
        dockerfile.check(OLD)
    dockerfile.check(CURRENT)
    dockerfile.check(docker_version("1.41", "5.8", "Podman Engine"))


def test_what_only_looks_like_new_syntax_is_not_refused():
    lines = 'RUN echo $((1<<4)) "a <<b" && cat <<<word && cp --link a b\nCOPY --chmod=755 a /a'
    assert Dockerfile("Dockerfile", f"FROM base\n{lines}\n").check(OLD) is None


@pytest.mark.parametrize(
    ("line", "copies_all"),
    [
        (f"COPY {rest}", True)
        for rest in (". .", "./ /app", "a \\\n * /app/", '[".", "/app"]', "--chown=a / /x")
    ]
    + [
        (f"COPY {rest}", False) for rest in ("a .", "src/* ./", "--from=build / /", '["a", "."]', "./a ./b .")
    ],
)
def test_a_hidden_dockerfile_is_kept_from_buildkit_only_where_it_could_be_copied(line, copies_all):
    assert (
        Dockerfile("Dockerfile", f"FROM base\n{line}\n", is_hidden=True).needs_classic_builder() == copies_all
    )


@pytest.mark.docker
async def test_a_dockerfile_is_built_with_buildkit_from_an_images_id_with_no_registry(tmp_path, output_of):
    (tmp_path / "a").write_text("")
    os.chown(tmp_path / "a", os.getuid() or 1234, -1)
    dockerfile = f"""# syntax=docker/dockerfile:1
FROM {await DockerCodeExecToolProvider(base_image()).prepare()}
        ARG TARGETARCH
        RUN --mount=type=tmpfs,target=/cache echo $TARGETARCH >/arch
        COPY --chmod=741 a /a"""
    output = await output_of(dockerfile, "echo $(cat /arch) $(stat -c '%a %U' /a)")
    assert output in ("amd64 741 root\n", "arm64 741 root\n")


@pytest.mark.docker
async def test_a_dockerfile_that_is_ignored_never_reaches_the_image(tmp_path, output_of):
    (tmp_path / ".dockerignore").write_text("Dockerfile\n.*\n")
    (tmp_path / "a").write_text("")
    assert await output_of(f"FROM {base_image()}\nCOPY . /app", "ls -A /app") == "a\n"
    with pytest.raises(SetupError, match=r"line 2 .* needs BuildKit, with which line 3 "):
        await output_of(f"FROM {base_image()}\nARG TARGETARCH\nCOPY . /app", "true")


@pytest.mark.docker
@pytest.mark.interop
async def test_heredocs_are_built_on_a_current_engine(output_of):
    with engine() as client:
        if int(client.version()["Version"].split(".")[0]) < 23:
            pytest.skip("Heredocs need Docker 23 or later. Point DOCKER_HOST at one.")
    dockerfile = f"FROM {base_image()}\n{HEREDOCS}COPY --link Dockerfile /d"
    assert await output_of(dockerfile, "cat /a /b /c; ls /d") == "a\nb\nc\n/d\n"
