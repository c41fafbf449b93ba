import numpy as np
import pytest
import torch

import tuner
from tests.training.pipelines import create_pipeline
from tuner.training import device


def test_configure_device_raises_for_unusable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(tuner.InputError, match="cannot use"):
        device.configure_device(True, 1)


def test_select_dtype_avoids_bf16_where_cpu_gradients_are_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "has_bf16", lambda _: True)
    assert create_pipeline(tmp_path, model="resnet34").dtype == torch.float32
    assert create_pipeline(tmp_path, model="cnn8").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("capability", "expected"), [((7, 5), torch.float16), ((6, 1), torch.float32)]
)
def test_gpu_without_bf16_uses_fp16_if_it_has_tensor_cores(monkeypatch, capability, expected):
    monkeypatch.setattr(device, "has_bf16", lambda _: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert device.select_reduced_dtype(torch.device("cuda")) == expected


def test_prefetching_keeps_the_order_of_rows(monkeypatch):
    monkeypatch.setattr(device, "get_free_bytes", lambda _: 0)
    monkeypatch.setattr(device, "copy_to_device", lambda array, _: array.tolist())
    array = device.DeviceArray(10 * np.arange(20), torch.device("cuda"))
    index_arrays = np.arange(20)[::-1].reshape(10, 2)
    assert list(array.iter_rows(index_arrays)) == (10 * index_arrays).tolist()
