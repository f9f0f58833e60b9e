"""Headless Chromium and a review server, for the benchmark of the pages and for their tests."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
LAPTOP_VIEWPORT = {"width": 1366, "height": 740}
_DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Yields a headless browser without background network traffic."""
    flags = [f"--disable-{feature}" for feature in _DISABLED_FEATURES]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM_PATH, args=flags) as browser,
    ):
        yield browser


@contextmanager
def run_review_server(*arguments: object) -> Iterator[str]:
    """Runs `hybrid review` with `arguments` and yields its URL. On exit, kills it without cleanup."""
    command = [sys.executable, "-m", "hybrid", "review", "--no-browser", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, "hybrid review did not start"
            yield url
        finally:
            server.kill()
