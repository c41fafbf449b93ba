"""The study file that `tuner init` writes."""

import json
import os
import re
from pathlib import Path

from tuner.data.prepare import DatasetSummary
from tuner.spec.loader import get_referenced_path, iter_path_fields
from tuner.spec.schema import NAMED_DATA, Study

BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
_PATCH_SIZE = 14


def generate_study_file(
    study: Study, summary: DatasetSummary, directory: Path, has_gpu: bool
) -> str:
    """Return the YAML text for `study`, with its paths relative to `directory`."""
    file = get_referenced_path(study.data.source)
    name = re.sub(r"[^A-Za-z0-9]+", "-", file.stem).strip("-")[:80] or "study"
    name = study.name if "name" in study.model_fields_set else name
    keys = study.model_dump(include={"data"}, exclude_unset=True, exclude_none=True)
    for _, section, key in iter_path_fields(keys):
        section[key] = os.path.relpath(section[key], directory)
    data = [f"  {key}: {_quote(value)}" for key, value in keys["data"].items()]
    size, model_lines = _choose_model(study, summary, has_gpu)
    if size and not study.data.image_size:
        data.append(f"  image_size: {size}")
    return "\n".join(
        [
            *(f"# {line}" for line in _describe_dataset(summary, size)),
            f"name: {_quote(name)}",
            "data:",
            *data,
            "  # validation: checked/    # images whose labels you trust, to choose by",
            "  # test: test/             # images whose labels you trust, to measure the gain on",
            "  # corrections: corrections.csv    # the download of the report's label review",
            "",
            "# Leave this out if the labels are noisy already. It makes some wrong on purpose.",
            "# noise: {kind: symmetric, rate: 0.4}",
            "",
            *model_lines,
            "",
            "losses: [alpha, nce_rce, moments]",
            "# search:",
            "#   strategy: adaptive           # or grid, for dense tuning surfaces",
            "#   tune: auto                   # training settings to tune; [] tunes only the loss",
            "#   metric: balanced_accuracy    # the default if the classes are imbalanced",
            "#   max_time: 2h",
            "",
        ]
    )


def _choose_model(
    study: Study, summary: DatasetSummary, has_gpu: bool
) -> tuple[int | None, list[str]]:
    """Return the `data.image_size` to set, if any, and the YAML lines that select the model."""
    if summary.feature_count:
        return None, ["model: linear    # or mlp"]
    side = min(summary.largest)
    if study.data.source in NAMED_DATA or side < 32:
        model = study.model if study.data.source in NAMED_DATA else "mlp"
        return None, [f"model: {model}    # mlp | fashion-cnn | cnn8 | wrn-40-2 | {BACKBONE}"]
    # A pretrained network needs small images enlarged, but little is gained past four times.
    return study.data.image_size or min(224, 4 * side) // _PATCH_SIZE * _PATCH_SIZE, [
        f"model: {BACKBONE}    # pretrained; or torchvision/resnet50, cnn8, my_net.py:build",
        "training:",
        "  # true: train only the last layer, on features computed once. Quick on a laptop.",
        "  # false: fine-tune the whole network. It needs a GPU.",
        f"  frozen: {_quote(not has_gpu)}",
    ]


def _describe_dataset(summary: DatasetSummary, size: int | None) -> list[str]:
    splits = ", ".join(f"{count:,} {split}" for split, count in summary.splits.items())
    classes = [f"{_quote(name)} {count:,}" for name, count in summary.classes.items()]
    extremes = summary.smallest, summary.largest
    sizes = dict.fromkeys(f"{width}×{height}" for height, width in extremes)
    colors = "grey" if summary.channels == 1 else "colour"
    kind, shape = "images", f"{' to '.join(sizes)} pixels, {colors}"
    if summary.feature_count:
        kind, shape = "samples", f"{summary.feature_count:,} features each"
    return [
        f"{summary.images:,} {kind} ({splits}) in {len(classes)} classes:",
        "  " + ", ".join(classes[:12]) + (", ..." if len(classes) > 12 else ""),
        f"{shape}. Decoded, they take {summary.cache_bytes(size) / 1e6:,.1f} MB of disk.",
        *(line for notice in summary.notices for line in _escape_unprintable(notice).splitlines()),
    ]


def _quote(value: object) -> str:
    """Return `value` as JSON, which is valid YAML and keeps `no` or `a: b` a string."""
    return _escape_unprintable(json.dumps(value, ensure_ascii=False))


def _escape_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else f"\\U{ord(c):08x}" for c in text)
