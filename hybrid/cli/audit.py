"""`hybrid audit`."""

import sys
from pathlib import Path
from typing import Any

import click

from hybrid.cli import options


@click.command("audit")
@click.argument("images", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.model_option
@options.rules_option
@options.make_format_option("table", "json")
@click.option(
    "--top",
    default=20,
    type=click.IntRange(1),
    metavar="N",
    help="How many of each kind the table shows.  [default: 20]",
)
@options.add_region_options
@options.backbone_option
@options.device_option
def command(
    images: tuple[Path, ...],
    model: Path | None,
    rules: Path | None,
    output_format: str,
    top: int,
    backbone: Path | None,
    device: str | None,
    **region_options: Any,
) -> None:
    """Find suspect labels, violated rules and confusable classes.

    IMAGES are directories of class directories, or CSV files, as for `fit`. They may be those of the fit.
    """
    from hybrid.evaluation.audit import audit
    from hybrid.pipeline.model import load
    from hybrid.reporting.audit_output import write_audit

    result = audit(images, load(model, rules, backbone, device).with_regions(**region_options))
    write_audit(result, output_format, sys.stdout, top)
    sys.exit(1 if result.unreadable else 0)
