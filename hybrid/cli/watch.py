"""`hybrid watch`."""

import sys
from contextlib import closing
from pathlib import Path

import click

from hybrid.cli import options


@click.command("watch")
@click.argument("source")
@options.model_option
@options.rules_option
@options.given_option
@options.make_format_option("table", "jsonl")
@click.option("--events", type=click.Path(path_type=Path), metavar="FILE", help="Write events as JSON Lines.")
@click.option(
    "--pictures",
    "image_directory",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Save each event's best image.",
)
@click.option("--every-frame", is_flag=True, help="Classify each moving object in every frame of a file.")
@options.regions_option
@options.backbone_option
def command(
    source: str,
    model: Path | None,
    rules: Path | None,
    given: dict[str, str],
    output_format: str,
    events: Path | None,
    image_directory: Path | None,
    every_frame: bool,
    regions: str | None,
    backbone: Path | None,
) -> None:
    """Detect and classify moving objects in front of a fixed camera.

    SOURCE is a directory of frames, a video file, or a camera's number. The table has a row for each event,
    and jsonl a record for each frame. The exit status is 1 if a frame could not be read.
    """
    from hybrid.pipeline.model import load
    from hybrid.watching import output, watch

    loaded = load(model, rules=rules, backbone=backbone)
    with closing(watch(source, loaded, given=given, every_frame=every_frame, regions=regions)) as results:
        counts = output.write_watch_results(
            results, output_format, sys.stdout, loaded.rules, events, image_directory
        )
    if counts["unreadable"]:
        sys.exit(1)
