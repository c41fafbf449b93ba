"""The studies that are timed. Each trains for as many epochs as its source does."""


def _create_study(source, model, trials, training, **data):
    return {
        "data": {"source": source, **data},
        "noise": {"rate": 0.4},
        "model": model,
        "training": training,
        "losses": ["alpha", "nce_rce"],
        "search": {"strategy": "grid", "max_trials": trials, "confirm_seeds": 1, "extra_seeds": 0},
        # This is what `auto` chooses at the full length, which --epochs must not change.
        "resources": {"compile": "auto" if model.startswith("timm/") else "always"},
    }


# The GPU workloads are in order of priority, since a run with --timeout may not reach them all.
WORKLOADS = {
    "quickstart": "quickstart",
    "cnn8": _create_study("cifar10", "cnn8", 30, {"epochs": 60}),
    "fashion-cnn": _create_study("fashion-mnist", "fashion-cnn", 30, {"epochs": 15}),
    "resnet18-224": _create_study(
        "cifar10", "timm/resnet18.a1_in1k", 16, {"epochs": 10}, limit=10_000, test_limit=2000
    ),
    "wrn-40-2": _create_study("cifar10", "wrn-40-2", 16, {"epochs": 100, "lr": 0.1}),
    "resnet34": _create_study("cifar10", "resnet34", 16, {"epochs": 60}),
    "wrn-40-2-augmix": _create_study(
        "cifar10", "wrn-40-2", 16, {"epochs": 100, "lr": 0.1, "augmix": True}
    ),
}
SMALL_IMAGES = ("fashion-cnn", "cnn8", "wrn-40-2", "wrn-40-2-augmix", "resnet34")
