"""The training device: its configuration, precision and memory."""

import ctypes
import gc
import platform
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tuner.errors import InputError
from tuner.memory import get_memory_per_cpu
from tuner.models.factory import build_model, get_logits
from tuner.spec.schema import Study

CPU = torch.device("cpu")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_UPLOAD_BYTES = 2**28
_PREFETCH_COUNT = 4


def configure_device(use_gpu: bool, thread_count: int) -> torch.device:
    """Apply process-wide training settings, and return the device. Only a worker calls this.

    Raises:
        InputError: If `use_gpu` is true and torch cannot use a GPU.
    """
    if use_gpu and not torch.cuda.is_available():
        raise InputError(
            f"this worker was assigned a GPU that torch {torch.__version__} cannot use; install a "
            "matching driver and torch build, or set resources.gpus to 0 to train on the CPU"
        )
    torch.set_num_threads(thread_count)
    # A confident softmax has many denormal values, which a CPU multiplies slowly.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns activations to the kernel, so every step has page faults.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    if not use_gpu:
        return CPU
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", torch.cuda.current_device())


def select_local_device(study: Study) -> torch.device:
    """Return the device for work that runs outside a worker, such as retraining."""
    use_gpu = study.resources.gpus != 0 and torch.cuda.is_available()
    return torch.device("cuda", 0) if use_gpu else CPU


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` through pinned memory, without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class DeviceArray:
    """An array that stays on the GPU if it takes under a quarter of the free memory."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = np.asarray(array), device
        self._resident: Tensor | None = None
        if device.type == "cuda" and array.nbytes < get_free_bytes(device) // 4:
            dtype = torch.uint8 if array.dtype == np.uint8 else torch.float32
            self._resident = torch.empty(array.shape, dtype=dtype, device=device)
            # Upload in chunks, so that the host never holds a copy of a memory-mapped array.
            row_count = max(1, _UPLOAD_BYTES // array[0].nbytes)
            for start in range(0, len(array), row_count):
                rows = slice(start, start + row_count)
                self._resident[rows].copy_(torch.from_numpy(np.array(array[rows])))

    def take(self, indices: np.ndarray) -> Tensor:
        """Return the rows at `indices`, on the device."""
        if self._resident is not None:
            return self._resident[copy_to_device(indices, self.device)]
        return copy_to_device(self.array.take(indices, axis=0), self.device)

    def iter_rows(self, index_arrays: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """Yield `take` of each index array. For a GPU, threads read ahead from host memory."""
        if self._resident is not None or self.device.type == "cpu":
            yield from map(self.take, index_arrays)
            return
        with ThreadPoolExecutor(_PREFETCH_COUNT) as executor:
            pending: deque[Future[np.ndarray]] = deque()
            for indices in index_arrays:
                pending.append(executor.submit(self.array.take, indices, 0))
                if len(pending) > _PREFETCH_COUNT:
                    yield copy_to_device(pending.popleft().result(), self.device)
            for future in pending:
                yield copy_to_device(future.result(), self.device)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set torch's thread count for the duration of the block."""
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(original_count)


def use_evaluation_backend() -> AbstractContextManager[None]:
    """Disable TF32, to match a CPU, and cuDNN autotuning, which would run for each last batch."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False)


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 arithmetic."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_reduced_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest type for `device`: bf16, fp16 on older tensor cores, or float32."""
    if has_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    return torch.float16 if has_tensor_cores else torch.float32


def select_dtype(
    study: Study, class_count: int, shape: tuple[int, ...], device: torch.device
) -> torch.dtype:
    """Return the fastest type in which `device` computes the study's model correctly."""
    # A linear layer is too small to gain from a reduced type.
    if study.is_linear or study.training.precision == "float32":
        return torch.float32
    dtype = select_reduced_dtype(device)
    is_cpu_bf16 = device == CPU and dtype == torch.bfloat16
    if is_cpu_bf16 and _triggers_bf16_bug(build_model(study.model, class_count, shape), shape):
        return torch.float32
    return dtype


def compute_logits(network: nn.Module, inputs: Tensor) -> Tensor:
    """Run `network` in the precision of `inputs`, and return float32 logits."""
    if inputs.dtype == torch.float32:
        return get_logits(network(inputs)).float()
    with torch.autocast(inputs.device.type, inputs.dtype, cache_enabled=False):
        return get_logits(network(inputs)).float()


def _triggers_bf16_bug(network: nn.Module, shape: tuple[int, ...]) -> bool:
    """Detect a strided convolution of a one-pixel-wide input, whose oneDNN gradient is wrong."""
    widths = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1:
            layer.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[-1]))
    with torch.no_grad():
        network.eval()(torch.zeros(2, *shape))
    return 1 in widths


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model, or the CPU's instruction set."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"


def get_free_bytes(device: torch.device) -> int:
    """Return a worker's memory budget: free GPU memory, or half of its threads' fraction of RAM."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return get_memory_per_cpu() * torch.get_num_threads() // 2
