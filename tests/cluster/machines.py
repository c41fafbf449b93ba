"""Isolated machines made of Linux namespaces, and a Ray cluster on two of them."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import postgres
from tests.dependencies import require_dependency

HEAD_IP, WORKER_IP = "10.99.0.1", "10.99.0.2"
RAY_ADDRESS, JOBS_URL = f"{HEAD_IP}:6379", f"http://{HEAD_IP}:8265"
ACTOR_TITLE = "ray::PackTrainable"
_NAMESPACES = ["--net", "--pid", "--uts", "--mount-proc", "--kill-child"]


def need_namespaces():
    require_dependency(
        all(map(shutil.which, ["unshare", "nsenter", "setpriv", "ip"])), "util-linux and iproute2"
    )
    probe = subprocess.run(["unshare", *_NAMESPACES, "true"], capture_output=True)
    require_dependency(probe.returncode == 0, "root, to make namespaces")


def wait_until(condition, timeout_seconds=400):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout_seconds} seconds"
        time.sleep(0.05)
    return value


def get_child_pid(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return int(wait_until(children.read_text).split()[0])


class Machine:
    """Network, PID, UTS and mount namespaces, which end when this process does."""

    def __init__(self, name, environment=None, mount_source=None):
        self.environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.environment |= environment or {}
        mounts = ["nsenter", "-t", str(mount_source.pid), "-m"] if mount_source else []
        init_script = (
            f"echo {name} >/proc/sys/kernel/hostname; ip link set lo up; echo; sleep inf & wait"
        )
        command = ["setpriv", "--pdeathsig=KILL", *mounts, "unshare", *_NAMESPACES]
        self._process = subprocess.Popen(
            [*command, "bash", "-c", init_script], stdout=subprocess.PIPE
        )
        self._process.stdout.readline()
        self.pid = get_child_pid(self._process)
        self.command_prefix = ["nsenter", "-t", str(self.pid), "--net", "--pid", "--uts", "--mount"]

    def start(self, *command, cwd="/", output=subprocess.PIPE, **environment):
        """Start `command` as a process group leader. `get_child_pid(result)` is its PID."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "TUNER_"))
        }
        variables = inherited | self.environment | environment
        return subprocess.Popen(
            [*self.command_prefix, "setsid", "env", "-C", cwd, *map(str, command)],
            env={name: str(value) for name, value in variables.items() if value},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, exit_code=0, **options):
        """Run `command`, assert that it exits with `exit_code`, and return its output."""
        # A pipe would be held open by any server that the command leaves running.
        with tempfile.TemporaryFile("w+") as output:
            process = self.start(*command, output=output, **options)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(400)
            output.seek(0)
            text = output.read()
        assert process.returncode == exit_code, f"exit code {process.returncode}:\n{text}"
        return text

    def list_processes(self):
        """Return the command lines of the machine's processes, by host PID."""
        namespace, command_lines = Path(f"/proc/{self.pid}/ns/pid").readlink(), {}
        for directory in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (directory / "ns/pid").readlink() == namespace:
                    command_lines[int(directory.name)] = (
                        (directory / "cmdline").read_text().replace("\0", " ")
                    )
        return command_lines

    def get_host_path(self, path):
        """Return the path by which the host reaches the machine's `path`."""
        return Path(f"/proc/{self.pid}/root{path}")

    def close(self):
        """Kill all processes of the machine at once."""
        if self._process.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self._process.communicate()


class Cluster(contextlib.ExitStack):
    """A head node with PostgreSQL and a worker node, with one CPU each and a shared directory."""

    def __init__(self, **environment):
        super().__init__()
        root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="c-", dir="/tmp")))
        self.shared_directory, self.private_directory = root / "shared", root / "private"
        self.shared_directory.mkdir()
        self.private_directory.mkdir()
        self.environment = environment | {
            "HOME": self.private_directory,
            "XDG_STATE_HOME": self.private_directory,
            "TUNER_HOME": self.shared_directory / "home",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            # A lost node is noticed in seconds, where the defaults take a minute.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "3000",
            "RAY_health_check_failure_threshold": "3",
        }
        self.head = self._create_machine("head")
        self.head.run("mount", "-t", "tmpfs", "-o", "size=200m", "none", self.shared_directory)
        self.head.run("ip", "address", "add", f"{HEAD_IP}/32", "dev", "lo")
        self._start_ray(
            self.head,
            HEAD_IP,
            "--head",
            f"--dashboard-host={HEAD_IP}",
            f"--temp-dir={self.private_directory}",
        )
        self.add_worker()
        self.postgres = self.enter_context(postgres.Server(HEAD_IP, self.head.command_prefix))

    def add_worker(self):
        self.worker = self._create_machine("worker", self.head)
        link = f"to{self.worker.pid}"
        script = (
            f"ip link add name {link} type veth peer name eth0 netns {self.worker.pid} && "
            f"ip link set {link} up && ip route replace {WORKER_IP} dev {link} src {HEAD_IP}"
        )
        # This runs in the host's PID namespace, in which the worker's PID is valid.
        subprocess.run(
            ["nsenter", "-t", str(self.head.pid), "--net", "sh", "-c", script], check=True
        )
        self.worker.run(
            "sh", "-c", f"ip address add {WORKER_IP}/24 dev eth0 && ip link set eth0 up"
        )
        self._start_ray(self.worker, WORKER_IP, f"--address={RAY_ADDRESS}")

    def _create_machine(self, name, mount_source=None):
        machine = Machine(name, self.environment, mount_source)
        self.callback(machine.close)
        machine.run("mount", "-t", "tmpfs", "none", self.private_directory)
        machine.get_host_path(self.private_directory / "ray_bootstrap_config.yaml").write_text("{}")
        return machine

    def _start_ray(self, machine, address, *options):
        resources = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**27}"]
        machine.run("ray", "start", f"--node-ip-address={address}", *resources, *options)
