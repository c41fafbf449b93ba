import base64
import csv
import io

import numpy as np
import pytest
from PIL import Image

import tuner
from tests.browser import PHONE, open_page
from tests.report.studies import load_snapshot
from tests.studies import TINY, run_in_process
from tuner.report import review
from tuner.report.figures.context import FigureContext

CLASSES = ["-1", 'a,"b"', "=c"]


@pytest.fixture(autouse=True)
def omit_figures(monkeypatch):
    monkeypatch.setattr("tuner.report.html.draw_figures", lambda _: ([], []))


def decode_thumbnail(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def write_flipped_study(directory):
    """Write images whose class is plain to see, with every fourth label wrong."""
    rng, rows = np.random.default_rng(0), [("file", "label")]
    for index in range(240):
        pixels = rng.integers(0, 60, (9, 9), np.uint8)
        pixels[index % 3 * 3 : index % 3 * 3 + 3] += 190
        Image.fromarray(pixels).save(directory / f"=é {index}.png")
        offset = (1 + index // 12 % 2) * (index % 4 == 0)
        rows.append((f"=é {index}.png", CLASSES[(index + offset) % 3]))
    with (directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    training = {"epochs": 6, "batch_size": 32, "lr": 0.02, "augment": "none"}
    data = {"source": str(directory / "labels.csv")}
    return TINY | {"data": data, "noise": None, "model": "mlp", "training": training}


def save_report(directory):
    path = directory / "report.html"
    path.write_text(tuner.report_page("tiny", home=directory / "home"), encoding="utf-8")
    return path.as_uri()


def download_corrections(page, path):
    with page.expect_download() as download:
        page.click("#download-corrections")
    download.value.save_as(path)


def test_decisions_survive_a_reload_and_apply_to_the_next_revision(browser, tmp_path):
    study, home = write_flipped_study(tmp_path), tmp_path / "home"
    run_in_process(study, home)
    issues = tuner.labels("tiny", home=home)
    third_class = next(c for c in CLASSES if c not in (issues[3].given, issues[3].suggested))
    expected = {
        issues[0].file: issues[0].suggested,
        issues[2].file: "",
        issues[3].file: third_class,
    }
    with open_page(browser, save_report(tmp_path)) as opened:
        page = opened.page
        page.locator(".card").first.focus()
        for key in "arxl":
            page.keyboard.press(key)
        page.keyboard.type(third_class)
        for key in ("Enter", "a", "ArrowLeft", "u"):
            page.keyboard.press(key)
        page.reload()
        assert page.inner_text("#review-progress") == f"4 of {len(issues)} reviewed, 3 corrected"
        states = page.locator(".card").evaluate_all("cards => cards.map(c => c.dataset.state)")
        assert states[:5] == ["changed", "rejected", "removed", "changed", "undecided"]
        download_corrections(page, tmp_path / "first.csv")
        assert opened.problems == []

    study["data"]["corrections"] = str(tmp_path / "first.csv")
    run_in_process(study, home)
    assert FigureContext(load_snapshot(home), "finished", []).dataset.corrections == expected
    with open_page(browser, save_report(tmp_path), PHONE) as opened:
        assert opened.page.inner_text("#review-progress").startswith("0 of")
        opened.page.get_by_role("button", name="Accept").first.click()
        download_corrections(opened.page, tmp_path / "second.csv")
    first, second = (
        (tmp_path / f"{n}.csv").read_text("utf-8").splitlines() for n in ("first", "second")
    )
    assert set(first) < set(second) and len(second) == len(first) + 1


def test_filters_and_pages_reach_every_issue(browser, snapshot, tmp_path):
    issues = tuner.labels("tiny", home=tmp_path / "home")
    with open_page(browser, save_report(tmp_path)) as opened:
        page = opened.page

        def list_files():
            return page.locator(".card").evaluate_all("cards => cards.map(c => c.dataset.file)")

        page.click("#next-page")
        assert list_files() == [issue.file for issue in issues[20:40]]
        page.select_option("#class-filter", issues[0].given)
        page.select_option("#split-filter", issues[0].split)
        matches = [
            i.file for i in issues if (i.given, i.split) == (issues[0].given, issues[0].split)
        ]
        assert list_files() == matches[:20]
        assert page.inner_text("#page-range").endswith(f"of {len(matches)}")


def test_build_review_holds_each_issue_with_its_own_pixels(snapshot, tmp_path):
    context = FigureContext(snapshot, "finished", [])
    data, issues = review.build_review(context)[0], tuner.labels("tiny", home=tmp_path / "home")
    assert [row[0] for row in data["issues"]] == [issue.file for issue in issues]
    pixels = np.array(decode_thumbnail(data["thumbnails"][-1]).convert("L"))
    assert (pixels == context.dataset.load_images()[issues[-1].row].squeeze()).all()


@pytest.mark.parametrize(("limit", "is_complete"), [(300_000, True), (20_000, False)])
def test_encode_thumbnails_stays_within_the_limit(monkeypatch, limit, is_complete):
    monkeypatch.setattr(review, "MAX_THUMBNAIL_BYTES", limit)
    images = np.random.default_rng(0).integers(0, 256, (30, 200, 200, 3), np.uint8)
    urls = review.encode_thumbnails(images, list(range(30)))
    assert sum(map(len, urls)) <= limit and (len(urls) == 30) == is_complete
    assert decode_thumbnail(urls[0]).width < 200
