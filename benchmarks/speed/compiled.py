"""An expert's script: one compiled trial at a time, with the data on the device and no Ray.

It borrows tuner's on-device augmentation, so the comparison isolates packing and graph capture.
Usage: `python -m benchmarks.speed.compiled REQUEST_FILE`.
"""

import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.trial import DEVICE, create_network, create_optimizer
from tuner.data.dataset import Dataset
from tuner.losses.criterion import convert_to_tensors, get_loss_function
from tuner.losses.functions import compute_jensen_shannon
from tuner.training.batches import BatchKey, iter_batch_blocks
from tuner.training.inputs import InputPipeline
from tuner.training.optimizer import compute_learning_rate

EVALUATION_BATCH_SIZE = 1000
# reduce-overhead replays the compiled forward and backward passes as CUDA graphs.
COMPILE_MODE = "reduce-overhead" if DEVICE.type == "cuda" else "default"


@torch.compile(mode=COMPILE_MODE)
def compute_loss(function, args, logits, labels, js_weight):
    views = logits.float().unflatten(0, (-1, len(labels)))
    loss = function(views[0], labels, **args)
    return loss + js_weight * compute_jensen_shannon(views) if len(views) > 1 else loss


def create_autocast(pipeline):
    return torch.autocast(DEVICE.type, pipeline.dtype, enabled=pipeline.dtype != torch.float32)


@torch.no_grad()
def compute_accuracy(network, pipeline, split):
    network.eval()
    predictions = []
    for start in range(0, len(split.indices), EVALUATION_BATCH_SIZE):
        samples = pipeline.samples.take(split.indices[start : start + EVALUATION_BATCH_SIZE])
        with create_autocast(pipeline):
            predictions.append(network(pipeline.transform(samples, pipeline.dtype)).argmax(1))
    return 100 * float(np.mean(torch.cat(predictions).cpu().numpy() == split.labels))


def train(network, compiled_network, pipeline, task):
    """Reinitialize `network` in place, which avoids recompiling, and train it on `task`."""
    training, dataset = task.training, pipeline.dataset
    network.load_state_dict(create_network(pipeline, task).state_dict())
    optimizer = create_optimizer(network, training, fused=True)
    function, args = get_loss_function(task.loss), convert_to_tensors(task.args, DEVICE)
    step_count = len(dataset.train.indices) // training.batch_size
    best_score, best_state = -1.0, None
    for epoch in range(training.epochs):
        start_time = time.perf_counter()
        network.train()
        for block in iter_batch_blocks(pipeline, BatchKey.from_task(task), epoch):
            for step, batch in enumerate(block.batches, block.first_step):
                torch.compiler.cudagraph_mark_step_begin()
                optimizer.param_groups[0]["lr"] = compute_learning_rate(training, step, step_count)
                optimizer.zero_grad()
                with create_autocast(pipeline):
                    logits = compiled_network(batch.inputs)
                compute_loss(function, args, logits, batch.labels, training.js_weight).backward()
                optimizer.step()
        if (score := compute_accuracy(network, pipeline, dataset.validation)) >= best_score:
            best_score = score
            if task.is_confirmation:
                best_state = {name: x.clone() for name, x in network.state_dict().items()}
        epoch_seconds = time.perf_counter() - start_time
    metrics = {"validation": best_score, "test": None, "epoch_seconds": epoch_seconds}
    if best_state:
        network.load_state_dict(best_state)
        metrics["test"] = compute_accuracy(network, pipeline, dataset.test)
    return metrics


def main(file):
    request = pickle.loads(file.read_bytes())[0]
    start_time = time.perf_counter()
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(os.process_cpu_count())
    dataset = Dataset.load(request.directory.dataset)
    pipeline = InputPipeline(request.study, dataset, request.cache, DEVICE)
    network = create_network(pipeline, request.tasks[0])
    network.to(DEVICE, memory_format=torch.channels_last)
    compiled_network = torch.compile(network, mode=COMPILE_MODE)
    metrics = {task.key: train(network, compiled_network, pipeline, task) for task in request.tasks}
    file.with_suffix(".out").write_bytes(pickle.dumps((metrics, time.perf_counter() - start_time)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
