"""`hybrid import`."""

from pathlib import Path

import click

from hybrid.cli import rule_output


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--from",
    "input_format",
    type=click.Choice(("dimacs", "table"), case_sensitive=False),
    help="What FILE holds.  [default: dimacs for .cnf and .dimacs, else table]",
)
@click.option("--soft", type=float, metavar="WEIGHT", help="Give hard rules this weight, such as 0.95.")
@click.option("--names", type=click.Path(), metavar="FILE", help="The DIMACS variables' names, one a line.")
@click.option(
    "--numbers",
    type=click.Choice(("percent", "values"), case_sensitive=False),
    help="How to read a table's numbers above 1.",
)
@rule_output.output_option
def command(
    file: Path,
    input_format: str | None,
    soft: float | None,
    names: str | None,
    numbers: str | None,
    output: Path | None,
) -> None:
    """Turn a table or a DIMACS CNF file into rules.

    The table is a CSV file with a row for each class and a column for each attribute.
    """
    from hybrid.language.importing import import_rules

    rule_output.write_rule_text(
        import_rules(file, form=input_format, soft=soft, names=names, numbers=numbers), output
    )
