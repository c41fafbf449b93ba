"""Train every lattice setting on every task and seed, and store its curves. A rerun resumes."""

import argparse
import time

import numpy as np
import torch

from benchmarks.replay.lattice import Lattice
from benchmarks.replay.recording import SEED_COUNT
from benchmarks.replay.tasks import DEVELOPMENT, HELD_OUT, OUTPUT_DIRECTORY, create_study
from tuner.data.prepare import prepare_dataset
from tuner.losses.parameters import convert_to_loss_args
from tuner.training.device import configure_device
from tuner.training.inputs import InputPipeline
from tuner.training.pack import Pack
from tuner.trial import TrainingTask

_TOP_CLASS_COUNT = 10


@torch.no_grad()
def predict_logits(pack: Pack, split: str) -> torch.Tensor:
    """Return logits (members, n, K). All linear heads are evaluated in one matrix product."""
    pipeline = pack.pipeline
    if pipeline.study.model != "linear":
        return pack.predict(split)
    samples, indices = pipeline.get_split_samples(split)
    inputs = pipeline.transform(samples.take(indices), torch.float32)
    weights, biases = zip(*(member.network.parameters() for member in pack.members), strict=True)
    logits = torch.addmm(torch.cat(biases), inputs, torch.cat(weights).T)
    return logits.unflatten(1, (len(weights), -1)).transpose(0, 1)


def record_seed(pipeline: InputPipeline, lattice: Lattice, seed: int) -> dict[str, np.ndarray]:
    """Return each setting's validation predictions and test accuracy, by epoch.

    The top probabilities are those of the epoch with the best noisy validation accuracy.
    """
    training, dataset = pipeline.study.training, pipeline.dataset
    tasks = [
        TrainingTask(str(index), family, convert_to_loss_args(family, dict(point)), seed, training)
        for index, (family, point) in enumerate(lattice.settings)
    ]
    packs = [Pack(fold, tasks) for fold in (pipeline, *pipeline.rotations)]
    pack, labels = packs[0], dataset.get_scored_labels(pipeline.study.search.cross_validate)
    if (count := min(len(fold_pack.members) for fold_pack in packs)) < len(tasks):
        raise MemoryError(f"only {count} of {len(tasks)} settings fit in memory")
    predictions, accuracies = [], []
    best_counts = np.zeros(len(tasks))
    best_logits = torch.zeros(len(tasks), len(labels), pipeline.class_count)
    for _ in range(training.epochs):
        for fold_pack in packs:
            fold_pack.train_epoch()
        logits = torch.cat([predict_logits(fold_pack, "validation") for fold_pack in packs], 1)
        predictions.append(logits.transpose(0, 1).numpy().argmax(2).T.astype(np.uint8))
        test_predictions = predict_logits(pack, "test").transpose(0, 1).numpy().argmax(2).T
        accuracies.append(100 * (test_predictions == dataset.test.labels).mean(axis=1))
        correct_counts = (predictions[-1] == labels).sum(axis=1)
        improved = correct_counts >= best_counts
        best_logits[improved], best_counts[improved] = logits[improved], correct_counts[improved]
    top_probability, top_class = best_logits.softmax(2).topk(_TOP_CLASS_COUNT)
    return {
        "predictions": np.stack(predictions, axis=1),
        "accuracies": np.stack(accuracies, axis=1),
        "diverged": np.array([member.has_diverged for member in pack.members]),
        "top_class": top_class.numpy().astype(np.uint8),
        "top_probability": top_probability.numpy().astype(np.float16),
        "labels": labels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a substring of the tasks' names")
    name_filter = parser.parse_args().filter
    configure_device(use_gpu=False, thread_count=1)
    cache = OUTPUT_DIRECTORY / "cache"
    for task in (task for task in DEVELOPMENT + HELD_OUT if name_filter in task.name):
        directory = OUTPUT_DIRECTORY / task.name
        directory.mkdir(parents=True, exist_ok=True)
        study = create_study(task, use_pool=not task.is_small)
        pipeline = InputPipeline(study, prepare_dataset(study, cache), cache)
        for seed in range(SEED_COUNT):
            if not (path := directory / f"{seed}.npz").exists():
                start_seconds, temporary_path = time.process_time(), directory / "partial.npz"
                np.savez(temporary_path, **record_seed(pipeline, Lattice(task.class_count), seed))
                temporary_path.rename(path)
                print(
                    f"{task.name} {seed}: {time.process_time() - start_seconds:.1f} s", flush=True
                )


if __name__ == "__main__":
    main()
