"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def _parse_facts(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    facts: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if equals and not value:
            raise click.BadParameter(f"{name} has no value after the =")
        value = value or "true"
        if facts.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is given twice, as {facts[name]} and as {value}")
    return facts


given_option = click.option(
    "--given",
    multiple=True,
    callback=_parse_facts,
    metavar="K=V",
    help="A fact you know, such as hooves=false or region=europe. Repeat for more.",
)
model_option = click.option(
    "--model",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A fitted model.  [default: the bundled mammals]",
)
rules_option = click.option(
    "--rules",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A rule file to use in place of the model's own.",
)
backbone_option = click.option(
    "--backbone",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A directory with the CNN's weights, in place of the hub.",
)
device_option = click.option(
    "--device", metavar="DEVICE", help="Run the CNN in torch, on a device such as cuda or mps."
)
regions_option = click.option(
    "--regions",
    metavar="NAME",
    help="The region proposer, such as whole-image or fixed-camera.  [default: as the model was fitted]",
)
fixed_camera_option = click.option(
    "--fixed-camera", is_flag=True, help="Crop each frame of a fixed camera to what changed."
)
_detections_option = click.option(
    "--detections",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE.json",
    help="Crop each image to the animals that MegaDetector found.",
)
_min_confidence_option = click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Skip detections with a lower confidence.  [default: as the file advises, or 0.2]",
)


def add_region_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Adds the options that choose a region proposer, named as the arguments of `Model.with_regions`."""
    return regions_option(fixed_camera_option(_detections_option(_min_confidence_option(command))))


def make_format_option[Command: Callable[..., Any]](*choices: str) -> Callable[[Command], Command]:
    """Returns a `--format` option, with the first choice as its default."""
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(choices, case_sensitive=False),
        default=choices[0],
        show_default=True,
    )
