"""`hybrid evaluate`."""

import sys
from pathlib import Path
from typing import Any

import click

from hybrid.cli import options


@click.command("evaluate")
@click.argument("images", nargs=-1, type=click.Path(path_type=Path))
@options.model_option
@options.rules_option
@options.given_option
@click.option(
    "--strangers", type=click.Path(path_type=Path), metavar="DIR", help="Images of none of the classes."
)
@options.make_format_option("table", "json")
@click.option(
    "--plot",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="Draw risk against coverage, calibration and confusion into a .png, .svg or .pdf file.",
)
@options.add_region_options
@options.backbone_option
@options.device_option
def command(
    images: tuple[Path, ...],
    model: Path | None,
    rules: Path | None,
    given: dict[str, str],
    strangers: Path | None,
    output_format: str,
    plot: Path | None,
    backbone: Path | None,
    device: str | None,
    **region_options: Any,
) -> None:
    """Count right, wrong, partial and withheld answers on labelled images.

    IMAGES are directories of class directories, or CSV files, as for `fit`.
    Use images that were not in the fit.
    """
    if not images and (plot or not strangers):
        raise click.UsageError("give the labelled IMAGES to evaluate on")
    if plot:
        from hybrid.evaluation.plots import check_plot_destination

        check_plot_destination(plot)  # rejects an invalid destination before the first image is read

    from hybrid.evaluation.metrics import evaluate
    from hybrid.pipeline.model import load
    from hybrid.reporting.evaluation_output import write_evaluation

    evaluation = evaluate(
        images, load(model, rules, backbone, device), strangers=strangers, given=given, **region_options
    )
    write_evaluation(evaluation, output_format, sys.stdout)
    if plot:
        evaluation.plot(plot)
    sys.exit(1 if evaluation.unreadable else 0)
