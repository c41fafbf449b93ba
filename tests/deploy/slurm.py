"""A real two-node SLURM cluster in Linux namespaces that have no route to any other network."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.dependencies import require_dependency

REPOSITORY = Path(__file__).parents[2]
NODE_ADDRESSES = {"node1": "10.98.0.1", "node2": "10.98.0.2"}
FINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
_UNSHARE = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--kill-child"]
# cred_expire is the delay before a requeued job restarts. config_overrides accepts the CPU count.
_SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
ReturnToService=2
NodeName=node[1-2] CPUs=4 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def require_slurm():
    programs = ["slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "setpriv", "ip"]
    require_dependency(
        all(map(shutil.which, programs)), "slurm-wlm, munge, util-linux and iproute2"
    )
    probe = subprocess.run([*_UNSHARE, "true"], capture_output=True)
    require_dependency(probe.returncode == 0, "root, to create namespaces")


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is false after {timeout_seconds} s"
        time.sleep(0.3)
    return value


class Node:
    """Network, PID, UTS and mount namespaces, which end when the test process does."""

    def __init__(self, name, hosts_file, environment):
        self.environment = environment
        boot_script = (
            f"echo {name} >/proc/sys/kernel/hostname && mount --bind {hosts_file} /etc/hosts && "
            "ip link set lo up && echo ready && { sleep inf & wait; }"
        )
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *_UNSHARE, "bash", "-c", boot_script],
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"ready\n"
        parent_pid = self._process.pid
        self.pid = int(Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text())

    def run_command(self, *command, cwd="/", **environment):
        """Return the command's output. Fail if its exit code is not 0."""
        prefix = ["nsenter", "-t", self.pid, "--net", "--pid", "--uts", "--mount", "env", "-C", cwd]
        # A daemon that the command starts would keep a pipe open.
        with tempfile.TemporaryFile("w+") as output_file:
            process = subprocess.run(
                list(map(str, [*prefix, *command])),
                env=self.environment | {name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=subprocess.STDOUT,
                timeout=400,
            )
            output_file.seek(0)
            output = output_file.read()
        assert process.returncode == 0, f"{command} exited with {process.returncode}:\n{output}"
        return output

    def find_processes(self, pattern):
        """Return the host PIDs of this node's processes whose command line matches `pattern`."""
        namespace, pids = Path(f"/proc/{self.pid}/ns/pid").readlink(), []
        for directory in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (directory / "ns/pid").readlink() == namespace and re.search(
                    pattern, (directory / "cmdline").read_text().replace("\0", " ")
                ):
                    pids.append(int(directory.name))
        return pids

    def close(self):
        os.kill(self.pid, signal.SIGKILL)
        self._process.communicate()


class SlurmCluster(contextlib.ExitStack):
    """node1 runs the controller. Both nodes run jobs and share the host's files."""

    def start(self):
        directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        directory.chmod(0o755)
        (directory / "slurm.conf").write_text(_SLURM_CONFIG.format(directory=directory))
        # Naming the plugin skips slurmd's detection of cgroups. None is created.
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        hosts = {"localhost": "127.0.0.1"} | NODE_ADDRESSES
        (directory / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "TUNER_", "SLURM_", "SBATCH_"))
        } | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_CONF": str(directory / "slurm.conf"),
        }
        self.nodes = {}
        for name in NODE_ADDRESSES:
            self.nodes[name] = Node(name, directory / "hosts", environment)
            self.callback(self.nodes[name].close)
        first, second = self.nodes.values()
        link = f"ip link add name eth0 type veth peer name eth0 netns {second.pid}"
        subprocess.run(["nsenter", "-t", str(first.pid), "--net", *link.split()], check=True)
        for name, node in self.nodes.items():
            node.run_command("ip", "address", "add", f"{NODE_ADDRESSES[name]}/24", "dev", "eth0")
            node.run_command("ip", "link", "set", "eth0", "up")

        self.run_command = first.run_command
        self.run_command("mungekey", "--create", f"--keyfile={directory}/munge.key-file")
        munge_files = ["socket", "key-file", "pid-file", "log-file", "seed-file"]
        self.run_command("munged", *(f"--{name}={directory}/munge.{name}" for name in munge_files))
        self.run_command("slurmctld")
        for node in self.nodes.values():
            node.run_command("slurmd")
        wait_until(lambda: self.run_command("sinfo", "-h", "-o", "%T %D").strip() == "idle 2", 60)


class Workspace:
    """A submission directory with a small study, its TUNER_HOME and the controls of its loss."""

    def __init__(self, cluster, directory):
        self.cluster, self.directory = cluster, directory
        self.home = directory / "tuner-runs"
        self.gate_file = directory / "gate"
        self.local_directory = directory / "local"
        self.local_directory.mkdir()
        shutil.copy(Path(__file__).with_name("gated_loss.py"), directory / "loss.py")
        study = {
            "name": "tiny",
            "data": {"source": "digits"},
            "noise": {"kind": "symmetric", "rate": 0.4},
            "model": "mlp",
            "training": {"epochs": 2, "batch_size": 256},
            "losses": [{"name": "loss.py:family", "label": "gated"}],
            "search": {"strategy": "grid", "confirm_seeds": 2, "extra_seeds": 0},
            "resources": {"pack_size": 1, "cpus": 2},
        }
        (directory / "study.yaml").write_text(json.dumps(study))

    def submit_job(self, *sbatch_options, study="study.yaml"):
        output = self.cluster.run_command(
            *("sbatch", "--parsable", "--cpus-per-task=1", *sbatch_options),
            *(REPOSITORY / "docker/tuner.sbatch", study),
            cwd=self.directory,
            CONTROL_DIRECTORY=self.directory,
            SLURM_TMPDIR=self.local_directory,
        )
        return Job(self, output.strip())

    def get_training_hosts(self):
        return {path.name.split("-")[-1] for path in self.directory.glob("trained-on-*")}


class Job:
    def __init__(self, workspace, job_id):
        self.id = job_id
        self._cluster = workspace.cluster
        self._log_file = workspace.directory / f"slurm-{job_id}.out"

    def get_field(self, name):
        description = self._cluster.run_command("scontrol", "show", "job", self.id)
        return re.search(rf"\b{name}=(\S*)", description)[1]

    def read_log(self):
        return self._log_file.read_text() if self._log_file.exists() else ""

    def wait_until(self, condition):
        """Like `wait_until`, but fail with the log as soon as the job has ended."""

        def check_condition():
            has_ended = self.get_field("JobState") in FINAL_STATES
            value = condition()
            assert value or not has_ended, self.read_log()
            return value

        return wait_until(check_condition)

    def wait_for_restart(self, restart_count):
        self.wait_until(
            lambda: (
                self.get_field("Restarts") == str(restart_count)
                and self.get_field("JobState") != "COMPLETING"
            )
        )

    def wait_for_exit(self, expected_code):
        wait_until(lambda: self.get_field("JobState") in FINAL_STATES)
        assert self.get_field("ExitCode") == f"{expected_code}:0", self.read_log()

    def set_time_limit(self, minutes):
        self._cluster.run_command("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def send_signal(self, name):
        self._cluster.run_command("scancel", "--batch", f"--signal={name}", self.id)

    def kill_process(self, pattern):
        """Send SIGKILL to the process on node1 that matches `pattern`, once it exists."""
        pids = self.wait_until(lambda: self._cluster.nodes["node1"].find_processes(pattern))
        os.kill(pids[0], signal.SIGKILL)
