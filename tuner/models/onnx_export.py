"""Exporting a model to ONNX, with a statement of its preprocessing."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tuner.data.images import Preprocessing
from tuner.errors import InputError
from tuner.models.classifier import Classifier, ModelMetadata

ONNX_FILE = "model.onnx"
_PROBABILITY_TOLERANCE = 1e-3


def write_onnx(model: Classifier, samples: np.ndarray, directory: Path) -> dict[str, Any]:
    """Write `model.onnx`, and check it in ONNX Runtime against `model` on three or more `samples`.

    Returns:
        The `onnx` entry of `model.json`.

    Raises:
        InputError: If the network cannot be exported, or its export computes something else.
    """
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    inputs, path = model.cpu().preprocess(samples).contiguous(), directory / ONNX_FILE
    # The exporter logs each optional operator library that is not installed.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                (inputs[:2].clone(),),
                path,
                input_names=["input"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                external_data=False,
                verbose=False,
            )
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (logits,) = session.run(None, {"input": inputs.numpy()})
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{model.metadata.model} cannot be exported to ONNX ({cause}); leave out --onnx"
        ) from error
    difference = float((torch.tensor(logits).softmax(1) - model.probabilities(samples)).abs().max())
    if not difference <= _PROBABILITY_TOLERANCE:
        raise InputError(
            f"the ONNX export of {model.metadata.model} changes probabilities by {difference:.3g}; "
            "leave out --onnx"
        )
    return {
        "file": ONNX_FILE,
        "input": {"name": "input", "dtype": "float32", "shape": ["batch", *inputs.shape[1:]]},
        "output": {"name": "logits", "shape": ["batch", len(model.classes)]},
        "steps": _describe_preprocessing(model.metadata),
    }


def _describe_preprocessing(metadata: ModelMetadata) -> list[str]:
    if metadata.is_features:
        return ["Subtract `mean` from each row of features, and divide by `std`."]
    height, width, channels = metadata.image_shape
    settings = Preprocessing(**metadata.preprocessing or {})
    resize = "ImageOps.fit(image, " if settings.resize == "crop" else "image.resize("
    return [
        "Open the image with Pillow, and apply ImageOps.exif_transpose.",
        f"Scale a 16-bit image by 255 / {settings.white_level}, or a float image by 255; "
        "round, and clip at 255.",
        "Lay a transparent image over white. Convert any mode but L to RGB.",
        f"Resize: {resize}({width}, {height}), Image.Resampling.{settings.interpolation.upper()}).",
        f"Convert to mode {'L' if channels == 1 else 'RGB'}.",
        *["Repeat the gray channel three times."] * (channels < len(metadata.mean)),
        "Divide by 255, subtract `mean` and divide by `std`, for each channel.",
        "Transpose to (channels, height, width), and stack into a float32 batch.",
    ]
