"""A user's loss that logs its steps and reads its instructions in $LOSS_CONTROL_DIRECTORY."""

import os
import socket
import time
from pathlib import Path

import torch

import tuner


def loss(logits, labels, q):
    # The driver validates a loss on two samples, which must not count as a step.
    if len(labels) > 2:
        if q == 0.25:
            raise ValueError("this setting always crashes")
        if directory := os.environ.get("LOSS_CONTROL_DIRECTORY"):
            apply_controls(Path(directory))
    log_probability = logits.log_softmax(1).gather(1, labels[:, None])
    return ((1 - (q * log_probability).exp()) / q).mean()


def apply_controls(directory):
    with (directory / "steps").open("a") as step_log:
        step_log.write(socket.gethostname()[0])
    while (directory / "steps").stat().st_size >= float((directory / "step_limit").read_text()):
        time.sleep(0.05)
    time.sleep(float((directory / "delay_seconds").read_text()))
    try:
        (directory / "out_of_memory").unlink()
    except FileNotFoundError:
        return
    raise torch.OutOfMemoryError("CUDA out of memory")


family = tuner.Family(loss, (tuner.Axis("q", (0.125, 0.25, 0.5, 0.75, 1.0), (0.125, 1.0)),))
