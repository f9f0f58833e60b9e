"""Formats verification reports as a table, JSON or JUnit XML."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TextIO
from xml.etree import ElementTree

import orjson
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from hybrid.reporting.terminal import escape_control_characters, format_percent
from hybrid.verification.results import (
    Check,
    CheckStatus,
    SoftRule,
    VerificationReport,
    format_assignment,
    format_statement,
)

_STYLES: Mapping[CheckStatus, str] = {
    "passed": "green",
    "failed": "bold red",
    "warning": "yellow",
    "undecided": "bold magenta",
}
_PER_CLASS_SUMMARIES = {"reachable": "can occur", "answerable": "can be the answer"}
_STATEMENT_KINDS = ("prove", "possible", "test")
_MAX_DISPLAYED_ROWS = 20
"""Table rows per built-in check kind and status."""
_MAX_TITLE_WIDTH = 32


def write_reports(reports: Sequence[VerificationReport], output_format: str, stream: TextIO) -> None:
    """Writes verification reports.

    Args:
        reports: One report per rule file.
        output_format: `table`, `json` or `junit`.
        stream: The text stream to write to.
    """
    {"table": _write_table, "json": _write_json, "junit": _write_junit}[output_format](reports, stream)


def _write_json(reports: Sequence[VerificationReport], stream: TextIO) -> None:
    records = [report.record() for report in reports]
    merged_lists = {
        key: [item for record in records for item in record[key]] for key in ("checks", "soft_rules")
    }
    stream.write(
        orjson.dumps({"ok": all(reports), **merged_lists}, option=orjson.OPT_APPEND_NEWLINE).decode()
    )


def _write_junit(reports: Sequence[VerificationReport], stream: TextIO) -> None:
    """Writes a failed check as `failure`, an undecided one as `error`, and a warning as `system-out`."""
    root = ElementTree.Element(
        "testsuites", _make_junit_totals([check for report in reports for check in report.checks])
    )
    for report in reports:
        file = escape_control_characters(report.file)
        suite = ElementTree.SubElement(root, "testsuite", _make_junit_totals(report.checks), name=file)
        for check in report.checks:
            case = ElementTree.SubElement(
                suite, "testcase", name=escape_control_characters(check.name), classname=check.kind, file=file
            )
            if check.statement:
                case.attrib |= {
                    "file": escape_control_characters(check.statement.origin.file),
                    "line": str(check.statement.origin.line),
                }
            details = "\n".join(
                map(
                    escape_control_characters, [*check.message.splitlines(), *_format_cited_statements(check)]
                )
            )
            if check.status == "warning":
                ElementTree.SubElement(case, "system-out").text = f"warning: {details}"
            elif not check.ok:
                tag = "failure" if check.status == "failed" else "error"
                ElementTree.SubElement(
                    case, tag, type=check.status, message=escape_control_characters(check.message)
                ).text = details
    ElementTree.indent(root)
    stream.write(ElementTree.tostring(root, xml_declaration=True).decode() + "\n")


def _make_junit_totals(checks: Sequence[Check]) -> dict[str, str]:
    counts = Counter(check.status for check in checks)
    return {"tests": str(len(checks)), "failures": str(counts["failed"]), "errors": str(counts["undecided"])}


def _write_table(reports: Sequence[VerificationReport], stream: TextIO) -> None:
    console = Console(file=stream, soft_wrap=True)
    for index, report in enumerate(reports):
        stream.write("\n" * bool(index))
        console.print(Text(escape_control_characters(report.file), "bold"))
        stream.writelines(f"{line}\n" for line in _format_soft_rules(report.soft_rules))
        # Failures are sorted last, so that they remain visible in the terminal.
        rows = sorted(_iter_table_rows(report.checks), key=lambda row: (not row.ok, row.status != "passed"))
        width = min(_MAX_TITLE_WIDTH, max(cell_len(row.title) for row in rows))
        for row in rows:
            title = set_cell_size(
                escape_control_characters(row.title),
                max(width, cell_len(escape_control_characters(row.title))),
            )
            first_line, *other_lines = map(
                escape_control_characters,
                [*(row.message.splitlines() or [""]), *_format_cited_statements(row)],
            )
            console.print(
                Text.assemble("  ", (f"{row.status:9}", _STYLES[row.status]), f"  {title}  {first_line}")
            )
            stream.writelines(f"{'':15}{line}\n" for line in other_lines)
        counts = Counter(check.status for check in report.checks)
        totals = ", ".join(
            _format_status_count(counts[status], status) for status in _STYLES if counts[status]
        )
        console.print(Text(totals, _STYLES["passed" if report.ok else "failed"]))


def _iter_table_rows(checks: Sequence[Check]) -> Iterator[Check]:
    """Yields `checks`, merging the passed per-class ones and truncating to `_MAX_DISPLAYED_ROWS` per kind."""
    batches = defaultdict(list)
    for index, check in enumerate(checks):
        batches[index if check.kind in _STATEMENT_KINDS else check.kind, check.status].append(check)
    for batch in batches.values():
        kind, status = batch[0].kind, batch[0].status
        if kind in _PER_CLASS_SUMMARIES and status == "passed":
            classes = f"{len(batch):,} {'class' if len(batch) == 1 else 'classes'}"
            yield Check(kind, kind).mark_passed(f"{classes} {_PER_CLASS_SUMMARIES[kind]}")
            continue
        yield from batch[:_MAX_DISPLAYED_ROWS]
        if (omitted_count := len(batch) - _MAX_DISPLAYED_ROWS) > 0:
            yield Check(
                kind, kind, status=status, message=f"and {omitted_count:,} more, which --format json lists"
            )


def _format_cited_statements(check: Check) -> list[str]:
    """Returns a line for the checked statement, unless it passed, and for each statement in its core."""
    own_statements = [check.statement] if check.statement and check.status != "passed" else []
    causes = [statement for statement in (*check.blame, *check.because) if statement is not check.statement]
    return [
        *map(format_statement, own_statements),
        *(("  because " if own_statements else "") + format_statement(cause) for cause in causes),
    ]


def _format_soft_rules(soft_rules: Sequence[SoftRule]) -> Iterator[str]:
    if not soft_rules:
        return
    yield "  How often each soft rule holds given its premise, with the priors and all other rules counted:"
    yield "  written  effective"
    for soft_rule in soft_rules:
        effective = "none" if soft_rule.effective is None else format_percent(soft_rule.effective)
        given = f"  (given {format_assignment(soft_rule.contexts)})" if soft_rule.contexts else ""
        rule = escape_control_characters(f"{soft_rule.rule.name}: {soft_rule.rule.origin.text}{given}")
        yield f"  {format_percent(float(soft_rule.rule.weight or 1)):>7}  {effective:>9}  {rule}"
    yield ""


def _format_status_count(count: int, status: str) -> str:
    return f"{count:,} {status}{'s' if status == 'warning' and count > 1 else ''}"
