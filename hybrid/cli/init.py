"""`hybrid init`."""

from pathlib import Path

import click

from hybrid.cli import rule_output


@click.command("init")
@click.argument("sources", metavar="PHOTOS...", nargs=-1, required=True, type=click.Path(path_type=Path))
@rule_output.output_option
def command(sources: tuple[Path, ...], output: Path | None) -> None:
    """Write a first rule file from the labels of your images.

    PHOTOS are directories of class directories, or CSV files with the columns `file` and `label`.
    """
    from hybrid.datasets.starter_rules import generate_starter_rules

    rule_output.write_rule_text(generate_starter_rules(sources), output)
