"""Plain-language text for a verdict, used by explanations and HTML pages."""

from typing import Protocol

from hybrid.reporting.terminal import UNKNOWN_ANSWER_TEXT, format_percent
from hybrid.verdict import Reason, Status

_METRIC_NAMES = {"outside_known_region": "novelty", "rule_conflict": "conflict", "ill_conditioned": "margin"}


class HasAnswer(Protocol):
    """A verdict, a counterfactual or a stored record."""

    @property
    def status(self) -> Status: ...
    @property
    def answer(self) -> str | None: ...


def format_name(name: object) -> str:
    """Returns the identifier `name` with spaces for underscores."""
    return str(name).replace("_", " ")


def format_headline(verdict: HasAnswer) -> str:
    """Returns the answer of `verdict` as text: `snow leopard`, `some felid`, `I don't know`."""
    if verdict.answer is None:
        return "unreadable" if verdict.status == "error" else UNKNOWN_ANSWER_TEXT
    return f"{'some ' * (verdict.status == 'partial')}{format_name(verdict.answer)}"


def format_reason(reason: Reason, include_margin: bool = False) -> str:
    """Returns `reason` as a sentence.

    Args:
        reason: The reason for a rejection.
        include_margin: Whether to add the measured value and the threshold that it crossed.

    >>> format_reason(Reason("ambiguous", "not sure enough of cat", 0.61, 0.8), include_margin=True)
    'Not sure enough of cat: 61.0%, where it takes 80.0%.'
    >>> format_reason(Reason("outside_known_region", "unlike any cat seen in fitting", 0.998, 0.97),
    ...     include_margin=True)
    'Unlike any cat seen in fitting. The novelty is 0.998, which is 0.028 above the limit of 0.97.'
    """
    sentence, value, threshold = reason.message[:1].upper() + reason.message[1:], reason.value, reason.limit
    if reason.code in ("outside_known_region", "ambiguous", "no_photos"):  # these quote no rule and no file
        sentence = format_name(sentence)
    if not include_margin or value is None or threshold is None:
        return f"{sentence}."
    if reason.code == "ambiguous":
        return f"{sentence}: {format_percent(value)}, where it takes {format_percent(threshold)}."
    is_blank = reason.code == "outside_known_region" and value < threshold
    metric = "contrast" if is_blank else _METRIC_NAMES.get(reason.code, "value")
    margin = f"{abs(value - threshold):.2g} {'above' if value > threshold else 'below'}"
    return f"{sentence}. The {metric} is {value:.4g}, which is {margin} the limit of {threshold:g}."
