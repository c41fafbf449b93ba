from tuner.report.progress import ProgressDisplay


def test_update_without_a_terminal_prints_counts_and_feature_progress(snapshot, capsys):
    with ProgressDisplay() as display:
        display.update([snapshot.metadata], None, (1200, 5000))
        display.update([snapshot.metadata], None, (1300, 5000))
        display.update([snapshot.metadata], 2, (5000, 5000))
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert first.startswith("Trials done: ce confirm") and "1,200 of 5,000 images" in first
    assert "epoch 2 of 3" in second
