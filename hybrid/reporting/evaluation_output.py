"""Formats an evaluation as tables or JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich.cells import cell_len

from hybrid.evaluation.intervals import Share
from hybrid.evaluation.metrics import AnswerOutcome, Evaluation, EvaluationCase, count_outcomes
from hybrid.reporting.terminal import escape_control_characters, format_percent

_LABELLED_OUTCOME_TITLES: Mapping[AnswerOutcome, str] = {
    "right": "right",
    "partial": "partial (a true group)",
    "wrong": "wrong",
    "abstained": "abstained",
    "unjudged": "narrower than the label",
}
_OOD_OUTCOME_TITLES: Mapping[AnswerOutcome, str] = {
    "abstained": "abstained",
    "unjudged": "placed in a group (not judged)",
    "wrong": "wrong (given a class name)",
}
_MAX_DISPLAYED_WRONG_ANSWERS = 3


def write_evaluation(evaluation: Evaluation, output_format: str, stream: TextIO) -> None:
    """Writes an evaluation.

    Args:
        evaluation: The result to write.
        output_format: `json`, or `table` for text.
        stream: The destination.
    """
    if output_format == "json":
        return write_json(evaluation.record(), stream)
    sections, totals = [], [["", "photos", "share", "95% interval"]]
    if labelled_cases := evaluation.labelled_cases:
        sections.append(_format_class_table(evaluation))
        totals.append([_format_sample_size(labelled_cases, "labelled")])
        totals += [
            _format_estimate_row(_LABELLED_OUTCOME_TITLES[outcome], estimate)
            for outcome, estimate in evaluation.outcomes.items()
            if estimate.count or outcome != "unjudged"
        ]
        totals += [
            [f"Error rate (fitted for {evaluation.risk * 100:g}%)"],
            _format_estimate_row(f"of {evaluation.error_rate.of:,} answers", evaluation.error_rate),
            _format_estimate_row(
                f"of {evaluation.name_error_rate.of:,} class names", evaluation.name_error_rate
            ),
        ]
    if ood_cases := evaluation.ood_cases:
        estimates = count_outcomes(ood_cases)
        totals += [[_format_sample_size(ood_cases, "of strangers")]]
        totals += [
            _format_estimate_row(title, estimates[outcome]) for outcome, title in _OOD_OUTCOME_TITLES.items()
        ]
    sections.append(format_columns(totals, "<>>>"))
    if wrong_answers := _format_wrong_answers(ood_cases):
        sections.append(f"Strangers were most often taken for {wrong_answers}.")
    sections.append(
        f"The intervals count each group of photos, by {evaluation.grouped_by}, as one observation."
    )
    stream.write("\n\n".join(sections) + "\n")
    return None


def write_json(record: Mapping[str, Any], stream: TextIO) -> None:
    """Writes `record` to `stream` as one line of JSON.

    Raises:
        ValueError: `record` contains NaN or infinity.
    """
    stream.write(json.dumps(record, allow_nan=False) + "\n")


def format_columns(rows: Iterable[Sequence[str]], alignment: str) -> str:
    """Returns a table whose cells are never truncated or wrapped, so that paths can be copied.

    Args:
        rows: The cells. Short rows are padded with empty cells.
        alignment: `<` or `>` for each column.

    >>> print(format_columns([["class", "photos"], ["ox", "12"]], "<>"))
    class  photos
    ox         12
    """
    cells = [[*map(escape_control_characters, row), *[""] * (len(alignment) - len(row))] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def pad_cell(cell: str, align: str, width: int) -> str:
        return f"{cell:{align}{width + len(cell) - cell_len(cell)}}" if width else ""

    return "\n".join("  ".join(map(pad_cell, row, alignment, widths, strict=True)).rstrip() for row in cells)


def _format_class_table(evaluation: Evaluation) -> str:
    displayed_outcomes = [
        outcome
        for outcome, estimate in evaluation.outcomes.items()
        if estimate.count or outcome != "unjudged"
    ]
    rows = [["label", "photos", *displayed_outcomes, "share right", "95% interval", "taken for"]]
    for label, cases in evaluation.cases_by_label.items():
        estimates = count_outcomes(cases)
        counts = (
            f"{count:,}"
            for count in (len(cases), *(estimates[outcome].count for outcome in displayed_outcomes))
        )
        # Accuracy is undefined for a label that is a taxon group.
        accuracy_cells = (
            ["", ""]
            if label in evaluation.taxonomy.members
            else _format_estimate_row("", estimates["right"])[2:]
        )
        rows.append([label, *counts, *accuracy_cells, _format_wrong_answers(cases)])
    return format_columns(rows, f"<{'>' * (len(displayed_outcomes) + 3)}<")


def _format_estimate_row(title: str, estimate: Share) -> list[str]:
    if estimate.share is None:
        return [f"  {title}"]
    interval = f"{format_percent(estimate.low)} to {format_percent(estimate.high):>6}"
    return [f"  {title}", f"{estimate.count:,}", format_percent(estimate.share), interval]


def _format_sample_size(cases: Sequence[EvaluationCase], description: str) -> str:
    group_count = len({case.group for case in cases})
    noun = "Regions" if len({case.input for case in cases}) < len(cases) else "Photos"
    return f"{noun} {description}: {len(cases):,}, in {group_count:,} group{'s' * (group_count > 1)}"


def _format_wrong_answers(cases: Sequence[EvaluationCase]) -> str:
    answers = Counter(case.answer for case in cases if case.outcome == "wrong")
    return ", ".join(
        f"{answer} {count:,}" for answer, count in answers.most_common(_MAX_DISPLAYED_WRONG_ANSWERS)
    )
