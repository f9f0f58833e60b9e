"""`hybrid explain`."""

import sys
from pathlib import Path
from typing import Any

import click

from hybrid.cli import options


@click.command("explain")
@click.argument("image", type=click.Path(dir_okay=False, readable=False))
@options.model_option
@options.rules_option
@options.given_option
@options.make_format_option("table", "jsonl")
@click.option(
    "--maps",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.png",
    help="Save a heat map for the class and for each trait.",
)
@click.option(
    "--frames",
    multiple=True,
    type=click.Path(exists=True),
    metavar="PATH",
    help="A fixed camera's other frames.  [default for a model fitted to one: the image's directory]",
)
@options.add_region_options
@click.option(
    "--box",
    "box_number",
    type=click.IntRange(1),
    metavar="N",
    help="Which of the image's boxes to explain, in the order of `classify`.  [default: 1]",
)
@options.backbone_option
def command(
    image: str,
    model: Path | None,
    rules: Path | None,
    given: dict[str, str],
    output_format: str,
    maps: Path | None,
    frames: tuple[str, ...],
    box_number: int | None,
    backbone: Path | None,
    **region_options: Any,
) -> None:
    """Say why one image gets its verdict, and what would change it."""
    from hybrid.explanation import explain
    from hybrid.io.images import Crop
    from hybrid.pipeline.model import load
    from hybrid.reporting.explanation_text import write_explanation
    from hybrid.reporting.heatmaps import save_heat_maps
    from hybrid.reporting.records import format_json_line

    loaded_model = load(model, rules=rules, backbone=backbone)
    explanation = explain(loaded_model, image, given, frames or None, box_number=box_number, **region_options)
    if output_format == "jsonl":
        click.echo(format_json_line(explanation.record()).encode(), nl=False)
    else:
        write_explanation(explanation, sys.stdout, loaded_model.rules)
    if explanation.verdict.status == "error":
        sys.exit(1)
    if maps:
        save_heat_maps(Crop(image, explanation.close_up), explanation.heat, maps)
