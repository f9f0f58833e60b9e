"""Formats verdicts as a terminal table, streaming one row at a time."""

import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.style import Style

from hybrid.language.statements import Rules
from hybrid.reporting.records import escape_surrogates
from hybrid.verdict import Status, Verdict

UNKNOWN_ANSWER_TEXT = "I don't know"

_STATUS_STYLES = {
    "known": "bold green",
    "partial": "bold cyan",
    "unknown": "bold yellow",
    "error": "bold red",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_LONG_DISJUNCTION = re.compile(r"\w+(?: or \w+){4,}")
_MAX_DISPLAYED_RULES = 3
_MAX_DISPLAYED_POSTERIORS = 8
_SIZING_ROW_COUNT = 32


def write_table(verdicts: Iterable[Verdict], stream: TextIO, rules: Rules) -> None:
    """Writes a row for each verdict, with its reasons and rules, and then the totals.

    Args:
        verdicts: Consumed lazily. The first `_SIZING_ROW_COUNT` determine the column widths.
        stream: The destination.
        rules: The rules that produced the verdicts.
    """
    verdicts = iter(verdicts)
    first_verdicts: list[Verdict] = []
    try:
        first_verdicts.extend(islice(verdicts, _SIZING_ROW_COUNT))
    finally:  # the rows before an exception are still written
        table = TerminalTable(stream, rules, [verdict.input for verdict in first_verdicts])
        stream.writelines(
            [table.format_header(), *map(table.format_row, first_verdicts)] if first_verdicts else []
        )
    stream.writelines(map(table.format_row, verdicts))
    stream.write(table.format_totals())


class TerminalTable:
    """Formats rows incrementally, which rich's tables cannot: they need every row before printing.

    Args:
        stream: Determines the line width and the use of colour. Nothing is written to it.
        rules: The rules that produced the verdicts.
        input_names: The names that determine the width of the first column.
    """

    def __init__(self, stream: TextIO, rules: Rules, input_names: Iterable[str]) -> None:
        console = Console(file=stream)
        self._uses_color = console.color_system is not None and not (
            console.no_color or console.legacy_windows
        )
        self._width = console.width if console.is_terminal else None
        self._rules = rules
        self._has_classes = bool(rules.taxonomy.members)
        self._name_width = max(cell_len(escape_control_characters(name)) for name in ("input", *input_names))
        self._answer_width = max(
            map(cell_len, [UNKNOWN_ANSWER_TEXT, *(f"some {name}" for name in rules.taxonomy.answers)])
        )
        self._status_counts: Counter[Status] = Counter()
        self._answer_counts: Counter[str] = Counter()

    def format_header(self) -> str:
        """Returns the header line."""
        header = f"{'input':{self._name_width}}  {'answer':{self._answer_width}}  probability"
        return self._apply_style(header, "bold underline") + "\n"

    def format_row(self, verdict: Verdict) -> str:
        """Returns the lines for `verdict`, and adds it to the totals."""
        answer = self._format_answer(verdict)
        self._status_counts[verdict.status] += 1
        self._answer_counts.update([answer] if verdict.answer else [])
        name = escape_control_characters(verdict.input)
        styled_answer = self._apply_style(answer, _STATUS_STYLES[verdict.status])
        row = f"{name}{_make_padding(name, self._name_width)}  {styled_answer}"
        if verdict.probability is not None:
            row += f"{_make_padding(answer, self._answer_width)}  {format_percent(verdict.probability):>11}"
        return (
            "\n".join([row, *(self._format_note(*note) for note in _generate_notes(verdict, self._rules))])
            + "\n"
        )

    def format_totals(self) -> str:
        """Returns the totals of the formatted rows; empty if there were fewer than two."""
        if self._status_counts.total() < 2:
            return ""
        lines = ["", self._apply_style(format_counts(self._status_counts, self._has_classes), "bold")]
        if self._answer_counts.total() > len(self._answer_counts):
            counts = (f"{answer} {count:,}" for answer, count in self._answer_counts.most_common())
            lines.append(self._format_note("found", ", ".join(counts)))
        return "\n".join(lines) + "\n"

    def _format_answer(self, verdict: Verdict) -> str:
        if verdict.status == "partial":
            return f"some {verdict.answer}"
        if verdict.status == "known":
            return verdict.answer or "consistent"
        return UNKNOWN_ANSWER_TEXT if verdict.status == "unknown" else "unreadable"

    def _format_note(self, label: str, text: str) -> str:
        prefix, text = f"    {label:9}", escape_control_characters(text)
        if self._width and len(prefix + text) > self._width:
            text = f"\n{' ' * len(prefix)}".join(textwrap.wrap(text, max(20, self._width - len(prefix))))
        return self._apply_style(prefix, "dim") + text

    def _apply_style(self, text: str, style: str) -> str:
        return Style.parse(style).render(text) if self._uses_color else text


def format_counts(status_counts: Counter[Status], has_classes: bool = True) -> str:
    """Returns a summary line of verdict counts.

    Args:
        status_counts: The number of verdicts with each status.
        has_classes: False for rules without classes, where `known` means consistent.

    >>> format_counts(Counter(known=1200, error=1))
    '1,201 in all: 1,200 named, 1 unreadable'
    """
    descriptions: dict[Status, str] = {
        "known": "named" if has_classes else "consistent",
        "partial": "placed in a group",
        "unknown": "unknown",
        "error": "unreadable",
    }
    counts = ", ".join(
        f"{status_counts[status]:,} {description}"
        for status, description in descriptions.items()
        if status_counts[status]
    )
    return f"{status_counts.total():,} in all: {counts}"


def format_percent(probability: float) -> str:
    """Formats `probability` as a percentage, without rounding it to 100% or 0%.

    >>> [format_percent(p) for p in (1, 0.99999, 0.964, 0.00001, 0)]
    ['100%', '>99.9%', '96.4%', '<0.1%', '0%']
    """
    if probability in (0, 1):
        return f"{probability:.0%}"
    return ">99.9%" if probability > 0.999 else "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def _generate_notes(verdict: Verdict, rules: Rules) -> Iterator[tuple[str, str]]:
    if verdict.box:
        yield "box", "left {:.0%}, top {:.0%}, width {:.0%}, height {:.0%}".format(*verdict.box)
    for index, reason in enumerate(verdict.reasons):
        yield "" if index else "why", reason.message
    if verdict.top and verdict.status != "known":
        yield "closest", _format_probabilities(list(verdict.top.items())[:3])
    if verdict.p is not None and verdict.traits:
        traits = [(name, trait["p"]) for name, trait in verdict.traits.items() if "p" in trait]
        yield (
            "traits",
            _format_probabilities(sorted(traits, key=lambda pair: -pair[1])[:_MAX_DISPLAYED_POSTERIORS]),
        )
    lineage = rules.taxonomy.lineage.get(verdict.answer or next(iter(verdict.top), ""), ())
    for index, citation in enumerate(verdict.because[:_MAX_DISPLAYED_RULES]):
        yield "" if index else "rules", f"{_abbreviate_rule(citation.text, lineage)}  ({citation.rule})"
    if (omitted_count := len(verdict.because) - _MAX_DISPLAYED_RULES) > 0:
        yield "", f"and {omitted_count} more"
    if verdict.suggestion:
        yield "perhaps", verdict.suggestion


def _abbreviate_rule(rule: str, lineage: Collection[str]) -> str:
    """Returns `rule` with each long disjunction reduced to the names in `lineage`.

    >>> _abbreviate_rule("(fox or cat or rabbit or rat or weasel) -> small", {"felid", "cat"})
    '(cat or …) -> small'
    """

    def abbreviate_disjunction(match: re.Match[str]) -> str:
        names = match[0].split(" or ")
        relevant_names = [name for name in names if name in lineage]
        return " or ".join([*relevant_names, "…"]) if relevant_names else match[0]

    return _LONG_DISJUNCTION.sub(abbreviate_disjunction, rule)


def _format_probabilities(pairs: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {format_percent(probability)}" for name, probability in pairs)


def _make_padding(text: str, width: int) -> str:
    return " " * (width - cell_len(text))


def escape_control_characters(text: str) -> str:
    """Returns `text` with control characters and surrogates escaped, so that a terminal prints them."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], escape_surrogates(text))
