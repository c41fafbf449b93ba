"""Runs a study on a test cluster, injects faults at seeded steps, and restarts it when it stops."""

import contextlib
import os
import random
import signal
import time

from tests.cluster.machines import ACTOR_TITLE, RAY_ADDRESS, get_child_pid, wait_until
from tuner.store.database import Database

FAULTS = (
    "worker_crash",
    "node_failure",
    "out_of_memory",
    "database_outage",
    "corrupt_checkpoint",
    "disk_full",
    "sigint",
    "sigterm",
    "sigkill",
)


class FaultInjector:
    def __init__(self, cluster, controller, study_path, seed, log_path):
        self.cluster, self.controller = cluster, controller
        self.study_path, self.log_path = study_path, log_path
        self.random = random.Random(seed)
        self.url = cluster.postgres.new_database()
        self.home = cluster.shared_directory / f"faults-{seed}"
        self.host_home = cluster.head.get_host_path(self.home)
        self.database = Database(cluster.postgres.from_outside(self.url))

    def run_with_faults(self, faults, step_count, on_fault=lambda fault, step: None):
        """Finish the study, with each of `faults` in the loss's first `step_count` steps."""
        faults = self.random.sample(faults, len(faults))
        # The steps are 8 apart, because each of the two workers can pass the step limit by one.
        steps = sorted(self.random.sample(range(8, step_count, 8), len(faults)))
        self.controller.reset(delay_seconds=0.01, step_limit=steps[0])
        self._start_driver()
        for fault, step, next_step in zip(faults, steps, [*steps[1:], step_count], strict=True):
            self._wait_for_steps(step)
            self._next_step_limit = next_step
            getattr(self, f"inject_{fault}")()
            on_fault(fault, step)
        self.controller.set_step_limit()
        assert self.driver.wait(400) == 0, self.log_path.read_text()

    def inject_worker_crash(self):
        self._train_briefly()
        actors = self._list_actors()
        training_pids = sorted(pid for pid, title in actors.items() if ".train" in title)
        os.kill(self.random.choice(training_pids or list(actors)), signal.SIGKILL)

    def inject_node_failure(self):
        self._train_briefly()
        self.cluster.worker.close()
        self.cluster.add_worker()

    def inject_out_of_memory(self):
        trigger_path = self.controller.directory / "out_of_memory"
        trigger_path.touch()
        self._resume_training()
        wait_until(lambda: not trigger_path.exists())

    def inject_database_outage(self):
        self.cluster.postgres.stop()
        self._resume_training()
        time.sleep(self.random.uniform(3, 8))
        self.cluster.postgres.start()

    def inject_corrupt_checkpoint(self):
        # Checkpoints are read only after an interruption.
        self._signal_driver(signal.SIGKILL, -signal.SIGKILL)
        wait_until(lambda: not self._list_actors())
        for path in self.host_home.glob("studies/*/checkpoints/*.npz"):
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 0xFF
            path.write_bytes(self.random.choice([data, data[: len(data) // 3]]))
        self._restart_driver()

    def inject_disk_full(self):
        filler_path = self.host_home / "filler"
        with contextlib.suppress(OSError), filler_path.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))
        self.controller.set_step_limit(len(self.controller.steps) + 40)
        exit_code = self.driver.wait(240)
        filler_path.unlink()
        assert exit_code == 1, self.log_path.read_text()
        assert "free some space" in self.log_path.read_text().splitlines()[-1]
        self._restart_driver()

    def inject_sigint(self):
        self._interrupt_and_restart(signal.SIGINT, 130)

    def inject_sigterm(self):
        self._interrupt_and_restart(signal.SIGTERM, 143)

    def inject_sigkill(self):
        self._interrupt_and_restart(signal.SIGKILL, -signal.SIGKILL)

    def _interrupt_and_restart(self, signal_number, expected_exit_code):
        self._train_briefly()
        self._signal_driver(signal_number, expected_exit_code)
        self._restart_driver()

    def _resume_training(self):
        self.controller.set_step_limit(self._next_step_limit)

    def _train_briefly(self):
        """Resume training for a random time, so that a fault can also occur between steps."""
        self._resume_training()
        time.sleep(self.random.uniform(0, 0.2))

    def _signal_driver(self, signal_number, expected_exit_code):
        os.killpg(get_child_pid(self.driver), signal_number)
        assert self.driver.wait(60) == expected_exit_code, self.log_path.read_text()

    def _list_actors(self):
        processes = self.cluster.head.list_processes() | self.cluster.worker.list_processes()
        return {pid: title for pid, title in processes.items() if ACTOR_TITLE in title}

    def _wait_for_steps(self, step_count):
        wait_until(
            lambda: self.driver.poll() is not None or len(self.controller.steps) >= step_count
        )
        assert self.driver.poll() is None, self.log_path.read_text()

    def _restart_driver(self):
        """Restart the driver and wait for a step, so that the next fault occurs during training."""
        wait_until(lambda: not self._list_actors())
        self._resume_training()
        previous_step_count = len(self.controller.steps)
        self._start_driver()
        self._wait_for_steps(previous_step_count + 1)

    def _start_driver(self):
        with self.log_path.open("a") as output:
            self.driver = self.cluster.head.start(
                *("tuner", "run", self.study_path, "--address", RAY_ADDRESS, "--db", self.url),
                output=output,
                TUNER_HOME=self.home,
            )
