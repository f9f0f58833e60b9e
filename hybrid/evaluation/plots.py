"""Plots an evaluation as one figure: risk against coverage, calibration and confusion."""

import io
import logging
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hybrid.errors import UsageError
from hybrid.io.discovery import PathLike
from hybrid.io.overwrite import check_overwrite
from hybrid.io.paths import write_atomically

if TYPE_CHECKING:
    from hybrid.evaluation.metrics import Evaluation

logger = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")
_CREATOR = "hybrid evaluate"  # stored in the metadata, to recognise a plot that may be replaced
_MAX_DISPLAYED_LABELS = 50
_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#777777"


def get_plot_format(path: PathLike) -> str:
    """Returns the suffix of `path`. Raises `UsageError` unless it is one of `FORMATS`."""
    if (suffix := Path(path).suffix[1:].lower()) not in FORMATS:
        raise UsageError(f"{path}: the name of a plot must end in .png, .svg or .pdf")
    return suffix


def check_plot_destination(path: PathLike) -> None:
    """Raises `UsageError` if `path` has an unsupported suffix, or is a file other than an earlier plot."""
    get_plot_format(path)
    check_overwrite(
        Path(path), lambda file: _CREATOR.encode() in file.read(), f"was not written by {_CREATOR}"
    )


def save_plots(evaluation: Evaluation, path: PathLike) -> None:
    """Writes the figure of `evaluation` to `path`, in the format of its suffix.

    Raises:
        UsageError: `check_plot_destination` rejects `path`, or `evaluation` has no labelled images.
    """
    check_plot_destination(path)
    content, suffix = io.BytesIO(), get_plot_format(path)
    with rc_context({"font.size": 9, "svg.fonttype": "none"}), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        draw_figure(evaluation).savefig(content, format=suffix, dpi=130, metadata={"Creator": _CREATOR})
    if suffix != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        logger.warning("%s: the font lacks some letters of your class names; an .svg file shows them", path)
    write_atomically(Path(path), content.getvalue())


def draw_figure(evaluation: Evaluation) -> Figure:
    """Draws the three panels. Raises `UsageError` if `evaluation` has no labelled images."""
    if not evaluation.labelled_cases:
        raise UsageError("the plots need labelled images, but only --strangers was given")
    height = max(7.5, 2.5 + 0.2 * min(len(evaluation.cases_by_label), _MAX_DISPLAYED_LABELS))
    figure = Figure(figsize=(height + 6, height), layout="constrained")
    panels = figure.subplot_mosaic("rm\ncm", width_ratios=(5, height))
    _draw_risk_coverage(panels["r"], evaluation)
    _draw_calibration(panels["c"], evaluation)
    _draw_confusion(panels["m"], evaluation)
    return figure


def _draw_risk_coverage(axes: Axes, evaluation: Evaluation) -> None:
    _, coverage, risk = evaluation.compute_risk_coverage()
    axes.step(coverage, risk, color=_BLUE, label="a threshold on the probability alone")
    axes.axhline(evaluation.risk, color=_GREY, linestyle="--", linewidth=1, label="the risk fitted for")
    if (rate := evaluation.name_error_rate).share is not None:
        leaf_coverage = rate.of / (len(evaluation.labelled_cases) - evaluation.outcomes["unjudged"].count)
        error_bars = [[rate.share - rate.low], [rate.high - rate.share]]
        axes.errorbar(
            leaf_coverage, rate.share, error_bars, fmt="o", color=_ORANGE, capsize=3, label="this model, 95%"
        )
    axes.set(title="Risk and coverage", xlabel="images given a class name", ylabel="wrong among those")
    axes.set(xlim=(0, 1.02), ylim=(0, 1.3 * axes.get_ylim()[1]))
    _format_axes(axes)


def _draw_calibration(axes: Axes, evaluation: Evaluation) -> None:
    axes.plot((0, 1), (0, 1), color=_GREY, linestyle="--", linewidth=1, label="calibrated")
    for calibration_bin in evaluation.compute_calibration_bins():
        accuracy = calibration_bin.right
        axes.vlines(calibration_bin.probability, accuracy.low, accuracy.high, color=_BLUE, linewidth=1)
        axes.plot(calibration_bin.probability, accuracy.count / accuracy.of, "o", color=_BLUE)
        axes.text(calibration_bin.probability, 1.03, f"{accuracy.of:,}", color=_GREY, fontsize=7, ha="center")
    axes.set(title="Calibration, with the images in each bin", xlim=(-0.02, 1.03), ylim=(-0.02, 1.08))
    axes.set(xlabel="probability of the likeliest class", ylabel="how often it is the label")
    _format_axes(axes, legend="lower right")


def _draw_confusion(axes: Axes, evaluation: Evaluation) -> None:
    by_label, taxonomy = evaluation.cases_by_label, evaluation.taxonomy
    error_counts = Counter(
        {label: sum(case.outcome == "wrong" for case in cases) for label, cases in by_label.items()}
    )
    displayed_labels = dict(error_counts.most_common(_MAX_DISPLAYED_LABELS))
    rows = {label: cases for label, cases in by_label.items() if label in displayed_labels}
    title = (
        "Confusion" if len(rows) == len(by_label) else f"Confusion: the {len(rows)} labels with most errors"
    )
    rows |= {"(strangers)": evaluation.ood_cases} if evaluation.ood_cases else {}

    wrong_answers = Counter(
        case.answer for cases in rows.values() for case in cases if case.outcome == "wrong"
    )
    displayed_classes = {*rows, *dict(wrong_answers.most_common(_MAX_DISPLAYED_LABELS // 2))}
    classes = [
        leaf for leaf in taxonomy.leaves if leaf in displayed_classes and leaf not in taxonomy.other_leaves
    ]
    outcome_columns = {"partial": "(a true group)", "unjudged": "(not judged)", "abstained": "(abstained)"}
    outcome_columns["wrong"] = (
        "(a wrong group)" if {*wrong_answers} <= {*classes, *taxonomy.groups} else "(other errors)"
    )
    column_indices = {name: column for column, name in enumerate([*classes, *outcome_columns.values()])}
    counts, is_wrong = (np.zeros((len(rows), len(column_indices)), dtype=dtype) for dtype in (int, bool))
    for row, cases in enumerate(rows.values()):
        for case in cases:
            column = column_indices[
                case.answer if case.answer in column_indices else outcome_columns[case.outcome]
            ]
            counts[row, column] += 1
            is_wrong[row, column] = case.outcome == "wrong"

    fractions = counts / counts.sum(axis=1, keepdims=True)
    for colour_map, mask in (("Blues", is_wrong), ("Oranges", ~is_wrong)):
        cells = np.ma.masked_array(fractions, mask | (counts == 0))
        axes.imshow(
            cells, cmap=colour_map, norm=PowerNorm(0.3, 0, 1), aspect="auto", interpolation="none", zorder=2
        )
    font_size = 6.5 if len(column_indices) > 25 else 9
    for row, column in np.argwhere(counts).tolist():
        text_colour = "white" if fractions[row, column] > 0.25 else "black"
        axes.text(
            column,
            row,
            str(counts[row, column]),
            color=text_colour,
            fontsize=font_size,
            ha="center",
            va="center",
        )
    axes.axvline(len(classes) - 0.5, color=_GREY, linewidth=0.8)
    axes.set_xticks(range(len(column_indices)), list(column_indices), rotation=90)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(title=f"{title} (errors in orange)", xlabel="answer", ylabel="label", axisbelow=True)
    axes.grid(color="#eeeeee")


def _format_axes(axes: Axes, legend: Literal["upper left", "lower right"] = "upper left") -> None:
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc=legend, frameon=False)
