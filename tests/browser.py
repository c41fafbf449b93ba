"""Headless Chromium from PATH, for tests of pages."""

import contextlib
import shutil
from dataclasses import dataclass, field

import pytest

from tests.dependencies import require_dependency

CHROMIUM_PATH = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=_FLAGS) as instance,
    ):
        yield instance


@pytest.fixture(scope="module")
def browser():
    require_dependency(CHROMIUM_PATH, "Chromium (apt-get install chromium)")
    with launch_chromium() as instance:
        yield instance


@dataclass
class OpenedPage:
    page: object
    problems: list = field(default_factory=list)
    """Console errors, exceptions, and requests for anything but the page's own address."""


@contextlib.contextmanager
def open_page(browser, url, viewport=LAPTOP, **options):
    """Open `url`. A request to any other origin is recorded and blocked."""
    origin = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"
    with browser.new_context(viewport=viewport, **options) as context:
        context.set_default_timeout(180_000)
        opened = OpenedPage(context.new_page())

        def block_request(route):
            opened.problems.append(f"requested {route.request.url}")
            route.abort()

        context.route(
            lambda address: not address.startswith((origin, "blob:", "data:")), block_request
        )
        opened.page.on("console", lambda m: m.type == "error" and opened.problems.append(m.text))
        opened.page.on("pageerror", lambda error: opened.problems.append(str(error)))
        opened.page.goto(url)
        yield opened


def count_plot_marks(page, selector):
    """Return the number of points, lines and images in each plot that matches `selector`."""
    marks = ".cartesianlayer :is(.point, .js-line, .hm image)"
    count = f"plots => plots.map(plot => plot.querySelectorAll('{marks}').length)"
    return page.locator(selector).evaluate_all(count)
