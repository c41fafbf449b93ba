"""The executor that trains in the driver's process, without Ray."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tuner.cluster.worker import Worker
from tuner.errors import InputError
from tuner.protocols import TaskSource
from tuner.spec.schema import Resources


class InProcessExecutor:
    """Runs one pack at a time in the calling thread, where breakpoints and profilers work.

    It uses at most one GPU, and has no timeout for a pack that hangs.

    Raises:
        InputError: If `resources.gpus` exceeds the number of GPUs that it can use.
    """

    def __init__(self, resources: Resources) -> None:
        self._thread_count = resources.threads
        self._use_gpu = resources.gpus != 0 and torch.cuda.is_available()
        if (resources.gpus or 0) > self._use_gpu:
            raise InputError(
                f"resources.gpus is {resources.gpus}, but the in_process executor can use "
                f"{int(self._use_gpu)} here; lower or remove resources.gpus"
            )

    def run_tasks(self, source: TaskSource) -> None:
        """Run the packs of `source`, and return when it is finished."""
        gpu_indices = [torch.cuda.current_device()] if self._use_gpu else []
        device = torch.device("cuda", *gpu_indices) if self._use_gpu else torch.device("cpu")
        worker = Worker()
        with torch.random.fork_rng(gpu_indices):
            while not source.is_finished:
                if (request := source.get_next_request(1, self._use_gpu)) is None:
                    continue
                messages = worker.run_request(request, lambda: device)
                while True:
                    with _use_worker_settings(self._thread_count):
                        message = next(messages)
                    if message.is_done:
                        break
                    source.on_update(request, message.update)
                source.on_pack_finished(request, message.error_message, message.cause)


@contextmanager
def _use_worker_settings(thread_count: int) -> Iterator[None]:
    """Apply the torch settings of a Ray worker temporarily, so that the results are equal."""
    previous_thread_count = torch.get_num_threads()
    was_benchmarking = torch.backends.cudnn.benchmark
    was_flushing = sys.float_info.min / 2 == 0  # torch has no getter for this setting.
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
        torch.set_flush_denormal(was_flushing)
        torch.backends.cudnn.benchmark = was_benchmarking
