import numpy as np
import pytest
from sklearn.datasets import load_digits

import tuner
from tests.studies import TINY, patch_executor, run_in_process
from tuner.report.console import render_comparison


def write_digits(path, image_count, wrong_count):
    digits = load_digits()
    labels = digits.target[:image_count].copy()
    labels[:wrong_count] = (labels[:wrong_count] + np.arange(wrong_count) % 9 + 1) % 10
    np.savez(path, x_train=(digits.images[:image_count] * 15).astype(np.uint8), y_train=labels)
    return TINY | {"data": {"source": str(path)}, "noise": None, "model": "mlp"}


def test_run_starts_a_revision_when_the_data_changes(tmp_path, capsys):
    home = tmp_path / "home"
    first = run_in_process(write_digits(tmp_path / "digits.npz", 900, 300), home)
    splits = {issue.file: issue.split for issue in tuner.labels("tiny", True, home=home)}
    study = write_digits(tmp_path / "digits.npz", 1000, 100)
    with pytest.raises(tuner.InputError, match="new revision"):
        tuner.labels("tiny", home=home)

    second = run_in_process(study, home)
    log = capsys.readouterr().err
    assert all(part in log for part in ("Revision 2", "200 relabel", "100 added"))
    assert (first.revision, second.revision, tuner.names(home=home)) == (1, 2, ["tiny"])
    assert tuner.result("tiny@1", home=home).best == first.best
    assert tuner.labels("tiny@1", home=home)
    new_splits = {issue.file: issue.split for issue in tuner.labels("tiny", True, home=home)}
    assert splits.items() <= new_splits.items()
    assert "tiny@2" in render_comparison(tuner.compare(["tiny@1", "tiny@2"], home=home))
    with patch_executor(lambda *_: pytest.fail("a trial was trained")):
        assert tuner.run(study, home=home).best == second.best
    with pytest.raises(tuner.InputError, match="epochs was 3, is 4"):
        run_in_process(study, home, overrides=["training.epochs=4"])
