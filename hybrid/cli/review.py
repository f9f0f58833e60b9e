"""`hybrid review`."""

import sys
from pathlib import Path

import click

from hybrid.cli import options


@click.command("review")
@click.argument("results", type=click.Path(path_type=Path))
@options.model_option
@options.rules_option
@click.option(
    "--corrections",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.csv",
    help="Where decisions are saved.  [default: results-corrections.csv, for results.jsonl]",
)
@click.option(
    "--photos",
    "image_root",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory that `classify` was run in, if that is neither this one nor the results' own.",
)
@options.regions_option
@options.fixed_camera_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any that is free]"
)
@click.option("--browser/--no-browser", default=True, help="Open the page in a browser.  [default: open it]")
@options.backbone_option
def command(
    results: Path,
    model: Path | None,
    rules: Path | None,
    corrections: Path | None,
    image_root: Path | None,
    regions: str | None,
    fixed_camera: bool,
    port: int,
    browser: bool,
    backbone: Path | None,
) -> None:
    """Check verdicts by eye, on a local page.

    RESULTS is a .jsonl or .csv file from `hybrid classify --output`. Give the same --model, --rules and
    --regions or --fixed-camera here.
    """
    from hybrid.pipeline.model import load
    from hybrid.reviewing import review

    sys.setswitchinterval(0.0005)  # or a save would wait for the thread that is loading torch
    loaded_model = load(model, backbone=backbone)
    review(
        results,
        loaded_model,
        rules=rules,
        corrections=corrections,
        photos=image_root,
        regions=regions,
        fixed_camera=fixed_camera,
        port=port,
        browser=browser,
    )
