"""`hybrid reason`."""

import gc
import sys

import click

from hybrid.cli import options


@click.command("reason")
@click.argument("file", type=click.Path(), metavar="RULES")
@options.given_option
@click.option(
    "--evidence",
    "evidence_path",
    type=click.Path(dir_okay=False),
    metavar="FILE.csv",
    help="One case a row, such as another network's scores. Columns are evidence names and an optional id.",
)
@options.make_format_option("table", "jsonl", "csv")
def command(file: str, given: dict[str, str], evidence_path: str | None, output_format: str) -> None:
    """Draw conclusions from the rules alone, with no network.

    Evidence reads hooves, hooves=false, hooves=0.9, size=small, size.small=0.7 or class.horse=0.6.
    With --evidence, each --given corrects every row.
    """
    from hybrid.language import read_rules
    from hybrid.language.evidence import read_evidence

    rules = read_rules(file)
    evidence = read_evidence(rules, given)  # reports an invalid fact before torch is imported

    from hybrid.datasets.evidence_table import read_evidence_table
    from hybrid.reporting.records import write_verdicts
    from hybrid.supervision.engine import DecisionEngine

    engine = DecisionEngine(rules)
    # Otherwise the garbage collector spends a quarter of a long run scanning torch's objects and records.
    gc.freeze()
    gc.set_threshold(200_000)
    name = ", ".join(f"{fact}={value}" for fact, value in given.items()) or "no evidence"
    batches = (
        read_evidence_table(rules, evidence_path, given)
        if evidence_path is not None
        else [(evidence, [name])]
    )
    write_verdicts(
        (verdict for batch in batches for verdict in engine.compute_verdicts(*batch)),
        output_format,
        sys.stdout,
        rules,
    )
