"""`hybrid verify`."""

import sys
from pathlib import Path

import click

from hybrid.cli import options


@click.command("verify")
@click.argument("files", nargs=-1, type=click.Path(), metavar="RULES...")
@click.option(
    "--model",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Include this model's fitted thresholds. Without RULES, check its own rules.",
)
@options.make_format_option("table", "json", "junit")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="How long one proof may take before it is undecided.  [default: 10]",
)
@click.option(
    "--smtlib",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Write each proof obligation here, for another solver to check.",
)
def command(
    files: tuple[str, ...], model: Path | None, output_format: str, timeout: float | None, smtlib: Path | None
) -> None:
    """Prove a rule file's claims, run its tests, and look for mistakes in it.

    Exits with 1 if a check fails or is left undecided. Warnings do not count.
    """
    from hybrid.language import Diagnostic, RuleError, read_rules
    from hybrid.pipeline.verify import verify
    from hybrid.reporting.verification_output import write_reports
    from hybrid.verification import DEFAULT_TIMEOUT

    if not files and model is None:
        raise click.UsageError("give a rule file to verify, or --model DIR")
    parsed_rules, diagnostics, reports = [], list[Diagnostic](), []
    for file in files:
        try:
            parsed_rules.append(read_rules(file))
        except RuleError as error:
            diagnostics += error.problems
    if diagnostics:
        raise RuleError(diagnostics)
    for number, rules in enumerate(parsed_rules or [None], 1):
        smtlib_directory = (
            smtlib / f"{number}-{Path(files[number - 1]).stem}" if smtlib and files[1:] else smtlib
        )
        reports.append(
            verify(rules, model=model, timeout=timeout or DEFAULT_TIMEOUT, smtlib=smtlib_directory)
        )
    write_reports(reports, output_format, sys.stdout)
    sys.exit(0 if all(reports) else 1)
