"""Wall time, peak memory and arithmetic."""

import contextlib
import shutil
import subprocess
import time

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from tuner.models.factory import build_model
from tuner.training.device import has_bf16, limit_threads


def run_and_measure(command, log, environment, deadline):
    """Return the seconds that `command` takes, and its host and GPU memory in GB every 2 seconds.

    Raises:
        TimeoutError: If `time.monotonic()` passes `deadline`. The command is killed.
    """
    started, host, gpu = time.perf_counter(), [0.0], [0.0]
    with log.open("w") as out:
        process = psutil.Popen(command, stdout=out, stderr=out, env=environment)
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                if process.wait(timeout=2):
                    raise SystemExit(f"{command} failed: see {log}")
                return time.perf_counter() - started, host, gpu
            if time.monotonic() > deadline:
                for child in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                raise TimeoutError
            host.append(_measure_host_gb(process))
            gpu.append(_measure_gpu_gb())


def _measure_host_gb(process):
    """Proportional set sizes, which count shared pages once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for child in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += child.memory_full_info().pss
    return total / 1e9


def _measure_gpu_gb():
    if not (torch.cuda.is_available() and shutil.which("nvidia-smi")):
        return 0.0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return max(map(float, subprocess.check_output(query).split())) * 2**20 / 1e9


def count_steps(pipeline):
    """Return the number of training steps in an epoch."""
    return len(pipeline.dataset.train.indices) // pipeline.study.training.batch_size


def count_epoch_flops(pipeline):
    """Count the floating-point operations of an epoch's training steps, without evaluation."""
    training = pipeline.study.training
    network = build_model(pipeline.study.model, pipeline.class_count, pipeline.input_shape)
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(2, *pipeline.input_shape)).sum().backward()
    images = count_steps(pipeline) * training.batch_size * (3 if training.augmix else 1)
    return counter.get_total_flops() / 2 * images


def measure_peak_flops(device):
    """FLOP/s of a large matrix product, in the device's fastest format."""
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    matrix, fastest = torch.randn(side, side, device=device, dtype=dtype), float("inf")
    with limit_threads(psutil.cpu_count()):
        for _ in range(10):
            started = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            fastest = min(fastest, time.perf_counter() - started)
    return 2 * side**3 / fastest
