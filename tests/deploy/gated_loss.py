"""A user loss that records which hosts train, and blocks while the file `gate` exists."""

import os
import socket
import time
from pathlib import Path

import tuner


def compute_loss(logits, labels, q):
    control_directory = os.environ.get("CONTROL_DIRECTORY")
    # The driver's own check of the loss uses two samples and must not block.
    if control_directory and len(labels) > 2:
        Path(control_directory, f"trained-on-{socket.gethostname()}").touch()
        while Path(control_directory, "gate").exists():
            time.sleep(0.1)
    log_probability = logits.log_softmax(1).gather(1, labels[:, None])
    return ((1 - (q * log_probability).exp()) / q).mean()


family = tuner.Family(compute_loss, (tuner.Axis("q", (0.25, 0.5, 1.0), (0.25, 1.0)),))
