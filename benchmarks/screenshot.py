"""Generates docs/images/review.png from the example images: `python -m benchmarks.screenshot`."""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import hybrid
from benchmarks.browser_support import LAPTOP_VIEWPORT, launch_chromium, run_review_server
from hybrid.batch.run import Run

PROJECT_ROOT = Path(__file__).parent.parent


def save_screenshot(output_path: Path = PROJECT_ROOT / "docs" / "images" / "review.png") -> None:
    """Saves a screenshot of the review page to `output_path`."""
    with (
        TemporaryDirectory() as temporary_directory,
        chdir(temporary_directory),
        launch_chromium() as browser,
    ):
        shutil.copytree(PROJECT_ROOT / "examples" / "photos", "photos")
        Run(hybrid.load(), "photos").save("results.jsonl")
        page = browser.new_page(viewport=LAPTOP_VIEWPORT)
        with run_review_server("results.jsonl") as url:
            page.goto(url)
            page.get_by_role("button", name="All photos").click()
            page.keyboard.type("nnh")
            page.get_by_text("Where it saw: cat").wait_for()
            page.get_by_text("None among the doubtful").wait_for()
            page.mouse.move(0, 0)
            page.screenshot(path=output_path)


if __name__ == "__main__":
    save_screenshot()
