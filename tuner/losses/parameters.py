"""Conversions between a search's parameters and a loss's arguments. It does not import torch."""

import re
from collections.abc import Mapping
from typing import Any

from tuner.errors import InputError

Arguments = dict[str, Any]
TRAINING_AXES = ("lr", "weight_decay")
_LAMBDA_PATTERN = re.compile(r"lambda_([1-9]\d*)")


def convert_to_loss_args(name: str, params: Mapping[str, Any]) -> Arguments:
    """Return `params` with (k, c) converted to (α, β), and each `lambda_i` put in `lambdas`."""
    args = dict(params)
    if name == "nce_rce" and ("k" in args or "c" in args):
        if args.keys() & {"k", "c", "alpha", "beta"} != {"k", "c"}:
            raise InputError(f"nce_rce got {', '.join(args)}; give k and c, or alpha and beta")
        k, c = args.pop("k"), args.pop("c")
        if not (k > 0 and 0 <= c <= 1):
            raise InputError(f"nce_rce: (k, c) is ({k}, {c}); give k above 0 and c from 0 to 1")
        return {"alpha": _round_significant(k * c), "beta": _round_significant(k * (1 - c))} | args
    if name in ("moments", "moments_convex") and "lambdas" not in args:
        coefficients = {
            int(m[1]): args.pop(m[0]) for m in map(_LAMBDA_PATTERN.fullmatch, params) if m
        }
        if coefficients:
            coefficients.setdefault(1, 1.0)
            args["lambdas"] = [
                coefficients.get(order, 0.0) for order in range(1, max(coefficients) + 1)
            ]
    return args


def convert_to_search_params(name: str, args: Mapping[str, Any]) -> Arguments:
    """Invert `convert_to_loss_args`, so that a study can fix a loss by its arguments."""
    params = dict(args)
    weights = [params.get("alpha"), params.get("beta")]
    if name == "nce_rce" and all(isinstance(value, int | float) and value > 0 for value in weights):
        alpha, beta = params.pop("alpha"), params.pop("beta")
        return {"k": _round_significant(alpha + beta), "c": alpha / (alpha + beta)} | params
    if name in ("moments", "moments_convex") and isinstance(params.get("lambdas"), list):
        lambdas = enumerate(params.pop("lambdas"), start=1)
        params |= {f"lambda_{i}": value for i, value in lambdas if (i, value) != (1, 1)}
    return params


def canonicalize_loss(name: str, args: Mapping[str, Any]) -> tuple[str, Arguments]:
    """Return one name and argument set for equal functions, so that they are trained once."""
    if name == "alpha":
        return canonicalize_loss("gce", {"q": 1 - 1 / args["alpha"]})
    if name == "moments":
        lambdas = [float(value) for value in args["lambdas"]]
        while len(lambdas) > 1 and lambdas[-1] == 0:
            lambdas.pop()
        return ("ce", {}) if lambdas == [1] else (name, {"lambdas": lambdas})
    if (name, args) in (("gce", {"q": 0}), ("term", {"t": 0})):
        return "ce", {}
    if (name, args) == ("taylor", {"t": 1}):
        return "gce", {"q": 1.0}
    return name, {k: v if isinstance(v, list) else _round_significant(v) for k, v in args.items()}


def _round_significant(value: float) -> float:
    """Round to 11 significant digits, so that 10 × (1 − 0.8) is exactly 2."""
    return float(f"{value:.11g}")
