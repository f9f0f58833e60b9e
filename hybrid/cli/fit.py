"""`hybrid fit`."""

from pathlib import Path
from typing import Any

import click

from hybrid.cli import options


@click.command("fit")
@click.argument("rules", type=click.Path(path_type=Path))
@click.argument("images", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The model's directory.",
)
@click.option(
    "--strangers", type=click.Path(path_type=Path), metavar="DIR", help="Images of none of the classes."
)
@click.option("--risk", default=0.05, show_default=True, help="The fraction of answers that may be wrong.")
@click.option("--backbone", metavar="NAME|DIR", help="Another timm model, or a directory that holds one.")
@options.add_region_options
@click.option(
    "--independent",
    is_flag=True,
    help="State that the images hold no bursts or repeated subjects, so that a certificate needs no dates.",
)
def command(
    rules: Path,
    images: tuple[Path, ...],
    output: Path,
    strangers: Path | None,
    risk: float,
    backbone: str | None,
    independent: bool,
    **region_options: Any,
) -> None:
    """Fit a model to your own images.

    IMAGES are directories of class directories, or CSV files with the columns `file` and `label`, and
    optionally `date` or `group`, and traits. Where two of them label one file, the later wins.
    """
    from hybrid.perception.encoders.weights import DEFAULT_BACKBONE
    from hybrid.pipeline.model_card import summarize_model
    from hybrid.training.fit import fit

    backbone = backbone or DEFAULT_BACKBONE
    model = fit(
        rules,
        images,
        output,
        strangers=strangers,
        risk=risk,
        backbone=backbone,
        independent=independent,
        **region_options,
    )
    click.echo("\n\n".join([*summarize_model(model), f"Saved to {output}; its README.md has the details."]))
    if model.learned.findings["unreadable"]:
        raise SystemExit(1)
