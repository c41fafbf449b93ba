"""Metadata and trial records for tests that train nothing."""

import multiprocessing

from search_spaces import Axis
from tuner.fileio import hash_json
from tuner.spec.schema import Study
from tuner.store import lock
from tuner.store.records import DataRecord, FamilyRecord, StudyMetadata, split_revision_name
from tuner.trial import TrialRecord

AXES = [Axis("q", (0.5,), (0.1, 1.0))]
FORK = multiprocessing.get_context("fork")


def make_metadata(database, name="shop"):
    base_name = split_revision_name(name.partition("/")[0])[0]
    data = DataRecord(
        digest="",
        classes=["cat'; DROP TABLE trials; --", "dög"],
        sizes={"train": 8, "validation": 2, "test": 2},
        validation_labels="noisy",
        test_labels="clean",
        realised_noise=None,
        notices=[],
    )
    return StudyMetadata(
        name=name,
        spec=Study(name=base_name, data={"source": "digits"}).model_dump(mode="json"),
        fingerprint={},
        directory=str(database.home / "studies" / f"{base_name}-{hash_json(name)[:8]}"),
        driver=lock.get_driver_id(),
        data=data,
        families={"gce": FamilyRecord(loss="gce", source=None, axes=[], published=None)},
    )


def make_trial(q=0.5):
    return TrialRecord("gce", "broad", 0, {"q": q}, f"key{q}", None)
