"""python -m benchmarks.labels [--root DIR]: the noise rate and `tuner labels`, on Fashion-MNIST.

cleanlab gets out-of-sample probabilities from five folds of the same network and recipe, trained
with cross-entropy. Each fold stops at its best epoch on the held-out fold itself, which favours it.
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedKFold

import tuner
from benchmarks.rivals import measure_cleanlab, measure_tuner, pool_noisy_splits
from tuner.data.dataset import Split
from tuner.data.prepare import prepare_dataset
from tuner.spec.loader import load_study
from tuner.training.inputs import InputPipeline
from tuner.training.pack import Pack
from tuner.trial import TrainingTask

HOME = Path("benchmarks/out/labels").absolute()
NOISES = (("symmetric", 0), ("symmetric", 0.2), ("symmetric", 0.4), ("asymmetric", 0.4))


def predict_out_of_sample(study, dataset, pool):
    probabilities = np.zeros((len(pool.indices), len(dataset.classes)))
    for folds in StratifiedKFold(5, shuffle=True, random_state=0).split(pool.indices, pool.labels):
        train, held_out = (Split(*(part[fold] for part in vars(pool).values())) for fold in folds)
        pipeline = InputPipeline(
            study, replace(dataset, train=train, validation=held_out), HOME / "cache"
        )
        pack, best = Pack(pipeline, [TrainingTask("", "ce", {}, 1, study.training)]), -1
        for _ in range(study.training.epochs):
            pack.train_epoch()
            predicted = pack.predict("validation")[0].softmax(1).numpy()
            if (correct_count := (predicted.argmax(1) == held_out.labels).sum()) > best:
                best, probabilities[folds[1]] = correct_count, predicted
    return probabilities


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--root")
    root = parser.parse_args().root
    shutil.rmtree(HOME, ignore_errors=True)
    for kind, rate in NOISES:
        data = {
            "source": "fashion-mnist",
            "root": root,
            "limit": 4000,
            "test_limit": 1000,
            "holdout": 0.2,
        }
        keys = {"name": f"{kind}-{rate}", "data": data, "noise": {"kind": kind, "rate": rate}}
        search = {"strategy": "adaptive", "max_trials": 16, "confirm_seeds": 2, "extra_seeds": 0}
        keys |= {"resources": {"executor": "in_process"}}
        study = load_study(keys | {"model": "mlp", "training": {"epochs": 15}, "search": search})
        tuner.run(study, home=HOME)
        dataset = prepare_dataset(study, HOME / "cache")
        pool = pool_noisy_splits(dataset)
        is_wrong = pool.labels != pool.source_labels
        probabilities = predict_out_of_sample(study, dataset, pool)
        row = {
            "study": study.name,
            "tuner": measure_tuner(study.name, HOME, dataset, is_wrong),
            "cleanlab": measure_cleanlab(pool.labels, probabilities, is_wrong)[1],
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
