"""`hybrid classify`."""

import logging
import os
import sys
from pathlib import Path
from typing import Any, TextIO, cast

import click

from hybrid.cli import options

logger = logging.getLogger(__name__)

_FILE = click.Path(path_type=Path, readable=False)


@click.command("classify")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.model_option
@options.rules_option
@options.given_option
@click.option("--contexts", type=_FILE, metavar="FILE.csv", help="Contexts for each image or directory.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "jsonl", "csv", "megadetector"], case_sensitive=False),
    help="[default: table, or as the suffix of --output says]",
)
@click.option(
    "--output",
    "-o",
    type=_FILE,
    metavar="FILE",
    help="Write to a file. The same command resumes an interrupted run.",
)
@click.option(
    "--report", type=_FILE, metavar="FILE.html", help="Also write a page with the images by verdict."
)
@options.add_region_options
@options.backbone_option
@options.device_option
@click.option("--ray", metavar="ADDRESS", help="Run the CNN on a Ray cluster: HOST:PORT or auto.")
def command(
    paths: tuple[str, ...],
    model: Path | None,
    rules: Path | None,
    given: dict[str, str],
    contexts: Path | None,
    output_format: str | None,
    output: Path | None,
    report: Path | None,
    backbone: Path | None,
    device: str | None,
    ray: str | None,
    **region_options: Any,
) -> None:
    """Name what is in images, or say why not.

    Each PATH is an image, or a directory to search. The exit status is 1 if any could not be read.
    """
    # Between batches, the idle threads of torch and numpy would spin on cores that the CNN needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from hybrid.batch.run import Run
    from hybrid.io import progress
    from hybrid.pipeline.model import load
    from hybrid.reporting.terminal import format_counts

    loaded_model = load(model, rules=rules, backbone=backbone, device=device)
    with progress.show_progress() as report_progress:
        run = Run(
            loaded_model,
            paths,
            given=given,
            contexts=contexts,
            report=report,
            ray=ray,
            progress=report_progress,
            **region_options,
        )
        if output is None or output == Path("-"):
            status_counts = run.write(cast(TextIO, progress.StdoutProxy()), output_format or "table")
        else:
            status_counts = run.save(output, output_format)
            logger.info("Wrote %s. %s.", output, format_counts(status_counts))
    if status_counts["error"]:
        sys.exit(1)
