"""A real PostgreSQL, from Debian's package. Import the fixtures `postgres` and `postgres_url`."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.dependencies import require_dependency

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
PGBOUNCER = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


class Server:
    """`inside` is a command prefix that enters a network namespace, where it listens on `host`."""

    def __init__(self, host="127.0.0.1", inside=()):
        self.host, self.inside, self.password = host, list(inside), f"pw{secrets.token_hex(8)}"
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        self.owner_prefix = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.directory, "postgres")
            self.owner_prefix = ["setpriv", "--reuid=postgres", "--regid=postgres", "--init-groups"]
        (self.directory / "password").write_text(self.password)
        (self.directory / "password").chmod(0o644)
        options = "-D data -U tuner -E UTF8 --no-sync --pwfile=password --auth=trust"
        self._run("initdb", *options.split())
        (self.directory / "data/pg_hba.conf").write_text(
            "local all all trust\nhost all all all scram-sha-256\n"
        )

    def start(self):
        options = f"-h {self.host} -p {self.port} -k {self.directory} -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        """Stop without a checkpoint, as in a crash."""
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")

    def new_database(self):
        name = f"db{secrets.token_hex(4)}"
        self._run("createdb", "-h", self.directory, "-p", str(self.port), "-U", "tuner", name)
        return f"postgresql://tuner:{self.password}@{self.host}:{self.port}/{name}"

    def from_outside(self, url):
        """The same database through its Unix socket, which needs no network."""
        return (
            f"postgresql://tuner@/{url.rpartition('/')[2]}?host={self.directory}&port={self.port}"
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self.directory)

    def _run(self, program, *arguments):
        command = [
            *self.inside,
            *self.owner_prefix,
            "env",
            "-C",
            self.directory,
            PROGRAMS / program,
            *arguments,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def run_pgbouncer(server, url, pool_size):
    """Run PgBouncer in transaction mode in front of `server`, and yield `url` through it."""
    require_dependency(PGBOUNCER, "PgBouncer (apt-get install pgbouncer)")
    port = find_free_port()
    config = server.directory / f"pgbouncer-{port}.ini"
    (users := config.with_suffix(".txt")).write_text(f'"tuner" "{server.password}"')
    config.write_text(
        f"[databases]\n* = host={server.host} port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {users}\n"
        f"pool_mode = transaction\ndefault_pool_size = {pool_size}\n"
    )
    command = [*server.owner_prefix, PGBOUNCER, config]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_listening(port):
                assert process.poll() is None, "PgBouncer exited"
                time.sleep(0.02)
            yield url.replace(f":{server.port}/", f":{port}/")
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def postgres():
    require_dependency(PROGRAMS, "PostgreSQL (apt-get install postgresql)")
    with Server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """Return the URL of a new, empty database."""
    return postgres.new_database()


@pytest.fixture
def pgbouncer_url(postgres, postgres_url):
    """Return the URL of a new database, behind a pool of one connection that all clients share."""
    with run_pgbouncer(postgres, postgres_url, pool_size=1) as url:
        yield url
