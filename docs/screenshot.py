"""Make docs/report.png: `tuner run quickstart && python -m docs.screenshot`."""

import sys
import tempfile
from pathlib import Path

import tuner
from tests.browser import CHROMIUM_PATH, launch_chromium, open_page

WIDTH = 1280


def main() -> None:
    if CHROMIUM_PATH is None:
        sys.exit("Chromium is not on PATH; install it, as with apt-get install chromium")
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        file = Path(directory) / "report.html"
        file.write_text(tuner.report_page("quickstart"), encoding="utf-8")
        with open_page(browser, file.as_uri(), {"width": WIDTH, "height": 800}) as opened:
            opened.page.wait_for_selector("body.drawn")
            # Down to the end of the first row of surfaces.
            box = opened.page.locator("#surfaces figure").first.bounding_box()
            clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 16}
            opened.page.screenshot(
                path=Path(__file__).with_name("report.png"), clip=clip, full_page=True
            )


if __name__ == "__main__":
    main()
