"""Real database servers, each on a port of loopback and in a folder of its own."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "s3cr@t/p%ss:word"
#: PostgreSQL refuses to run as root.
USER = "nobody" if os.geteuid() == 0 else None


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _server(command, folder, connect, stop_signal):
    def is_up():
        try:
            connect().close()
        except Exception:
            assert process.poll() is None, (folder / "log").read_text()
            return False
        return True

    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, user=USER, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_up():
                time.sleep(0.02)
            yield
        finally:
            process.send_signal(stop_signal)


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory(prefix="roundpen-database-") as name:
        if USER:
            shutil.chown(name, USER)
        yield Path(name)


@contextmanager
def postgresql():
    """Yields its address and a connection as the superuser `admin`. The role `writer` may change any table."""
    import psycopg

    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb is None:
        (pytest.fail if os.environ.get("ROUNDPEN_REQUIRE_POSTGRES") else pytest.skip)("PostgreSQL is missing")
    with _folder() as folder:
        data, port = folder / "data", _free_port()
        address = f"127.0.0.1:{port}/postgres"
        create = [initdb, "--no-sync", "-U", "admin", "-E", "UTF8", "--locale", "C", data]
        subprocess.run(create, user=USER, cwd=folder, check=True, capture_output=True)
        (data / "pg_hba.conf").write_text(
            "host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n"
        )
        serve = [
            Path(initdb).with_name("postgres"),
            "-D",
            data,
            "-F",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
        ]

        def connect():
            return psycopg.connect(f"postgresql://admin@{address}", autocommit=True)

        with _server(serve, folder, connect, 3), connect() as admin:
            admin.execute(f"create role writer login password '{PASSWORD}'")
            admin.execute(
                "grant pg_read_all_data, pg_write_all_data to writer; grant all on schema public to writer"
            )
            yield address, admin


@contextmanager
def mariadb():
    """Yields its address and a cursor as root. The user `writer` may do anything, and `reader` only SELECT."""
    import pymysql

    with _folder() as folder:
        port, settings = _free_port(), ["--no-defaults", f"--datadir={folder}/data"]
        create = [
            "mariadb-install-db",
            *settings,
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
        ]
        subprocess.run(create, user=USER, cwd=folder, check=True, capture_output=True)
        program = shutil.which("mariadbd") or "/usr/sbin/mariadbd"
        serve = [
            program,
            *settings,
            "--bind-address=127.0.0.1",
            f"--port={port}",
            f"--socket={folder}/socket",
        ]

        def connect():
            return pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True)

        with _server(serve, folder, connect, 9), connect() as connection, connection.cursor() as root:
            root.execute("create database shop")
            root.execute("use shop")
            for user, grant in ("writer", "all on *.*"), ("reader", "select on shop.*"):
                root.execute(f"grant {grant} to {user}@'127.0.0.1' identified by '{PASSWORD}'")
            yield f"127.0.0.1:{port}/shop", root
