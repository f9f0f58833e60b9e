"""Formats an audit as text or JSON."""

from collections.abc import Iterator
from typing import TextIO

from hybrid.evaluation.audit import Audit
from hybrid.evaluation.rule_violations import ViolatedRule
from hybrid.reporting.evaluation_output import format_columns, write_json
from hybrid.reporting.terminal import escape_control_characters, format_percent

_MAX_DISPLAYED_NAMES = 5


def write_audit(audit: Audit, output_format: str, stream: TextIO, max_entries: int) -> None:
    """Writes an audit.

    Args:
        audit: The result to write.
        output_format: `json`, or `table` for text.
        stream: The destination.
        max_entries: The maximum length of each list in the text. JSON is never truncated.
    """
    if output_format == "json":
        write_json(audit.record(), stream)
    else:
        sections = (
            _format_label_issues(audit, max_entries),
            _format_violated_rules(audit, max_entries),
            _format_confusable_classes(audit, max_entries),
        )
        stream.write("\n\n".join(map("\n".join, sections)) + "\n")


def _format_label_issues(audit: Audit, max_entries: int) -> Iterator[str]:
    yield (
        _format_heading("Doubtful labels", len(audit.labels), max_entries)
        + f", among {audit.photos:,} photos"
    )
    rows = [
        [
            f"  {issue.label}",
            format_percent(issue.probability),
            issue.looks_like,
            format_percent(issue.rival_probability),
            issue.input,
        ]
        for issue in audit.labels[:max_entries]
    ]
    if rows:
        yield format_columns([["  label", "", "looks like", "", "photo"], *rows], "<><><")
    if audit.in_fit:
        yield f"  In the fit, and so read by heads that had not seen them: {audit.in_fit:,}."
    if audit.unchecked:
        yield f"  Not checked, for lack of other photos of their class: {audit.unchecked:,}."


def _format_violated_rules(audit: Audit, max_entries: int) -> Iterator[str]:
    yield _format_heading("Rules that the photos contradict", len(audit.rules), max_entries)
    for violated_rule in audit.rules[:max_entries]:
        yield from map(escape_control_characters, _format_violated_rule(violated_rule))
    if names := [rule.name for rule in audit.untested]:
        omitted_text = f" and {len(names) - _MAX_DISPLAYED_NAMES:,} more" * (
            len(names) > _MAX_DISPLAYED_NAMES
        )
        yield escape_control_characters(
            f"  Not tested, for lack of labels or contexts: "
            f"{', '.join(names[:_MAX_DISPLAYED_NAMES])}{omitted_text}."
        )
    yield "  Without trait labels this is a weak test: heads that learned from a rule mostly repeat it."


def _format_violated_rule(violated_rule: ViolatedRule) -> Iterator[str]:
    origin, violations = violated_rule.rule.origin, violated_rule.violations
    yield f"  {origin.file}:{origin.line}: {origin.text}"
    for violation in violations[:_MAX_DISPLAYED_NAMES]:
        yield (
            f"    {violation.label}: broken in {violation.broken.count:,} of {violation.broken.of:,} photos "
            f"by {'your labels' if violation.by_labels else 'the readings'}, where the rules expect "
            f"{format_percent(violation.allowed)}; see {violation.example}"
        )
    if len(violations) > _MAX_DISPLAYED_NAMES:
        yield f"    and {len(violations) - _MAX_DISPLAYED_NAMES:,} more classes"
    advice = (
        "Turn the rule round"
        if violated_rule.suggested_weight < 0.5
        else "Make an exception, or change its weight"
    )
    yield f"    {advice}: beside the other rules, the data suggest @ {violated_rule.suggested_weight:g}."


def _format_confusable_classes(audit: Audit, max_entries: int) -> Iterator[str]:
    yield _format_heading("Classes too alike", len(audit.alike), max_entries)
    for pair in audit.alike[:max_entries]:
        yield f"  {' and '.join(pair.classes)}: {pair.swapped:.0%} of their photos are taken for the other."
        yield f"    {pair.advice}"


def _format_heading(title: str, count: int, max_entries: int) -> str:
    truncation_text = f"the first {max_entries:,} of " * (count > max_entries)
    return f"{title}: {truncation_text}{f'{count:,}' if count else 'none'}"
