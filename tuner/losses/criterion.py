"""`make_loss` and `load_loss`: any loss as a module with the interface of `nn.CrossEntropyLoss`."""

import inspect
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import yaml
from torch import Tensor, nn

from tuner.errors import InputError
from tuner.fileio import check_format_version
from tuner.losses.functions import LOSSES, LossFunction, validate_loss_args
from tuner.losses.parameters import convert_to_loss_args
from tuner.user_code import is_code_reference, load_reference, matches_digest

# These losses use statistics of the batch, so they cannot be evaluated one sample at a time.
_MOMENT_LOSSES = ("moments", "moments_convex")


def get_loss_function(name: str) -> LossFunction:
    """Return a shipped loss by its name, or a user's loss by its `file.py:name` reference."""
    return (
        cast(LossFunction, load_reference(name).loss) if is_code_reference(name) else LOSSES[name]
    )


def convert_to_tensors(
    args: Mapping[str, Any], device: torch.device, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """Return a loss's arguments as tensors, so that their values are not compiled into it."""
    return {key: torch.tensor(value, dtype=dtype, device=device) for key, value in args.items()}


class Loss(nn.Module):
    """A replacement for `nn.CrossEntropyLoss` that is computed in float32 or wider."""

    weight: Tensor | None

    def __init__(
        self,
        name: str,
        args: Mapping[str, Any],
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"{name}: reduction is {reduction!r}; give mean, sum or none")
        self._has_sample_terms = name != "term" and not is_code_reference(name)
        if not self._has_sample_terms and (weight is not None or reduction != "mean"):
            raise InputError(f"{name} is a function of the whole batch; omit weight and reduction")
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight))
        self.name, self.args = name, dict(args)
        self.ignore_index, self.reduction = ignore_index, reduction
        self._function = get_loss_function(name)
        self._tensor_args: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of `logits` (K), (n, K) or (n, K, d1, ...) against `labels`."""
        class_dim, is_soft = int(logits.ndim > 1), labels.is_floating_point()
        self._validate_shapes(tuple(logits.shape), labels, class_dim)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        target = labels.to(logits.dtype if is_soft else torch.long)
        weight = None if self.weight is None else self.weight.to(logits)
        if self.name == "ce":
            return nn.functional.cross_entropy(
                logits, target, weight, ignore_index=self.ignore_index, reduction=self.reduction
            )
        class_count, logits = logits.shape[class_dim], logits.movedim(class_dim, -1)
        target = target.movedim(class_dim, -1) if is_soft else target
        mask = target.sum(-1) != 0 if is_soft else target != self.ignore_index
        logits, target = logits[mask], target[mask]
        if not is_soft and ((target < 0) | (target >= class_count)).any():
            ignored = f"{self.ignore_index} to ignore"
            raise InputError(f"target must be 0 to {class_count - 1}, or {ignored}")
        function = self._bind_args(logits.device, logits.dtype)
        is_plain_mean = weight is None and self.reduction == "mean" and not is_soft
        if len(logits) and (is_plain_mean or not self._has_sample_terms):
            return function(logits, target)

        weight = logits.new_ones(class_count) if weight is None else weight
        sample_weights = target @ weight if is_soft else weight[target]
        if not len(logits):
            # The empty result stays in the autograd graph, with a zero gradient.
            losses = logits.sum(-1)
        elif self.name in _MOMENT_LOSSES:
            losses = function(logits, target, reduce=False)
        else:
            if is_soft:
                target = target * weight / sample_weights.where(sample_weights != 0, 1)[:, None]
            losses = torch.vmap(function)(logits[:, None], target[:, None])
        losses = logits.new_zeros(mask.shape).masked_scatter(mask, sample_weights * losses)
        if self.reduction == "mean":
            return losses.mean() if is_soft else losses.sum() / sample_weights.sum()
        return losses.sum() if self.reduction == "sum" else losses

    def _validate_shapes(self, shape: tuple[int, ...], target: Tensor, class_dim: int) -> None:
        """Raise InputError unless `target` and the class weights match logits of `shape`."""
        if not shape or shape[class_dim] < 2:
            raise InputError(f"logits have shape {shape}; give one logit per class, at least 2")
        index_shape = shape[:class_dim] + shape[class_dim + 1 :]
        if target.shape != (shape if target.is_floating_point() else index_shape):
            raise InputError(
                f"target is {target.dtype} of shape {tuple(target.shape)}; give integer class "
                f"indices of shape {index_shape}, or float probabilities of shape {shape}"
            )
        if self.weight is not None and self.weight.shape != (shape[class_dim],):
            raise InputError(f"weight has shape {(*self.weight.shape,)}; give one value per class")

    def _bind_args(self, device: torch.device, dtype: torch.dtype) -> LossFunction:
        """Return the loss function with its arguments bound as cached tensors."""
        if (device, dtype) not in self._tensor_args:
            # Tensors created in inference mode could not be used for training afterwards.
            with torch.inference_mode(False):
                self._tensor_args[device, dtype] = convert_to_tensors(self.args, device, dtype)
        return partial(self._function, **self._tensor_args[device, dtype])

    def extra_repr(self) -> str:
        return ", ".join([self.name, *(f"{key}={value}" for key, value in self.args.items())])


def make_loss(name: str, /, **params: Any) -> Loss:
    """Create a loss module.

    Args:
        name: The name of a shipped loss, or `file.py:name` for a `tuner.Family`.
        **params: The loss's arguments, or the parameters that a study reports for it. `weight`,
            `ignore_index` and `reduction` are those of `nn.CrossEntropyLoss`, unless a user's
            loss function has a parameter of that name.

    Raises:
        InputError: If the name or an argument is unknown, invalid or missing.

    >>> make_loss("nce_rce", k=10, c=0.8)
    Loss(nce_rce, alpha=8.0, beta=2.0)
    """
    option_keys = params.keys() & {"weight", "ignore_index", "reduction"}
    if is_code_reference(name):
        option_keys -= inspect.signature(get_loss_function(name)).parameters.keys()
    options = {key: params.pop(key) for key in option_keys}
    for key, value in params.items():
        try:
            torch.as_tensor(value)
        except TypeError, ValueError, RuntimeError:
            raise InputError(f"{name}: {key} is {value!r}; give numbers") from None
    args = convert_to_loss_args(name, params)
    if not is_code_reference(name):
        validate_loss_args(name, args)
    return Loss(name, args, **options)


def load_loss(path: str | Path) -> Loss:
    """Create the winning loss of a study. If it is a user's loss, its source file is executed.

    Args:
        path: A JSON or YAML file written by `tuner export`.

    Raises:
        InputError: If the file is not an export with a winner, or the loss's source has changed.
    """
    file = Path(path)
    try:
        parse = yaml.safe_load if file.suffix in (".yaml", ".yml") else json.loads
        export = parse(file.read_bytes())
        best = export["best"]
        if best is None:
            raise InputError(f"{path} names no winner; export the study once it has finished")
        name, args = best.get("source") or best["loss"], best["loss_args"]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    except ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError:
        fix = "write one with: tuner export NAME -o best.json"
        raise InputError(f"{path} is not a JSON or YAML export; {fix}") from None
    check_format_version(export.get("format", 1), str(path))
    if best.get("source") and not matches_digest(name, best["source_digest"]):
        raise InputError(f"{name} was edited after {path} was written; run the study again")
    return make_loss(name, **args)
