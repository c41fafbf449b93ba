"""Stored studies contain these names. A field may be added, but no serialized name may change."""

import pytest

from tests.store.samples import make_metadata, make_trial
from tuner.store import records
from tuner.store.database import Database
from tuner.trial import TrialResult

SERIALIZED_NAMES = {
    records.StudyMetadata: (
        "format name spec explicit_keys identity pinned_identity folder state error driver faults "
        "versions data families noise seconds seconds_left closed_by"
    ),
    records.DataRecord: "digest classes sizes validation_labels test_labels realised_noise notices",
    records.FamilyRecord: (
        "loss source axes published stage planned finished peaks finalists as_good"
    ),
    records.AxisRecord: "name scale searched bounds",
    records.NoiseRecord: "rate low high corrects",
}
RESULT_NAMES = "state epochs reason kept_epoch validation score test test_last mce seconds device"


@pytest.mark.parametrize("record_type", SERIALIZED_NAMES)
def test_metadata_keeps_its_serialized_names(record_type):
    names = record_type.model_json_schema(mode="serialization")["properties"]
    assert set(SERIALIZED_NAMES[record_type].split()) <= set(names)


def test_trial_attributes_keep_their_serialized_names():
    result = TrialResult("failed", reason="out of memory")
    attributes = records.serialize_trial(make_trial()) | records.serialize_result(result)
    assert {"stage", "seed", "params", "key", "source"} <= set(attributes["trial"])
    assert set(RESULT_NAMES.split()) <= set(attributes["outcome"])
    assert records.deserialize_trial("gce", 7, attributes).result == result


def test_snapshot_study_is_validated_once(tmp_path):
    snapshot = records.StudySnapshot(make_metadata(Database(home=tmp_path)), None, [])
    assert snapshot.study.data.source == "digits" and snapshot.study is snapshot.study
