"""Values and gradients from the losses' authors' code; `origins` in the file credits each."""

import json
from pathlib import Path

import pytest
import torch

import tuner
from tuner.losses.criterion import convert_to_tensors, get_loss_function
from tuner.losses.functions import compute_jensen_shannon
from tuner.losses.parameters import canonicalize_loss
from tuner.training.methods import compute_objective

VECTORS = json.loads(Path(__file__).with_name("loss_vectors.json").read_text())
# The only behaviour on offer, and so not arguments.
IMPLIED = {"clip": True, "normalize": False, "detach": "weights"}


def get_arguments(params):
    assert all(params.get(key, value) == value for key, value in IMPLIED.items())
    return {k: float(v) if v == "inf" else v for k, v in params.items() if k not in IMPLIED}


def compute_with_module(case, logits, labels):
    if case["loss"] in ("js", "base_plus_js"):
        return compute_with_trainer(case, logits, labels)
    return tuner.make_loss(case["loss"], **get_arguments(case["params"]))(logits, labels)


def compute_with_trainer(case, logits, labels):
    name, params, js_weight = case["loss"], case["params"], 0
    if name == "js":
        return compute_jensen_shannon(logits.reshape(-1, *logits.shape[-2:]))
    if name == "base_plus_js":
        name, params, js_weight = params["base"], params["base_params"], params["js_weight"]
    name, args = canonicalize_loss(name, get_arguments(params))
    tensors = convert_to_tensors(args, logits.device, logits.dtype)
    return compute_objective(
        get_loss_function(name), tensors, js_weight, logits.flatten(0, -2), labels
    )


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["id"])
@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (compute_with_module, torch.float64),
        (compute_with_module, torch.float32),
        (compute_with_trainer, torch.float32),
    ],
)
def test_value_and_gradient_match(case, compute, dtype):
    inputs = VECTORS["inputs"][case["input"]]
    logits = torch.tensor(inputs["logits"], dtype=dtype, requires_grad=True)
    value = compute(case, logits, torch.tensor(inputs["labels"]))
    value.backward()
    gradient = torch.tensor(case["grad"], dtype=torch.float64)
    value_tolerance = gradient_tolerance = {"rtol": case["rtol"], "atol": case["atol"]}
    if dtype == torch.float32:
        value_tolerance = {"rtol": 1e-4, "atol": 1e-6}
        gradient_tolerance = {"rtol": 0, "atol": 1e-4 * float(gradient.abs().max()) + 1e-6}
    torch.testing.assert_close(value.item(), float(case["value"]), **value_tolerance)
    torch.testing.assert_close(logits.grad.double(), gradient, **gradient_tolerance)
