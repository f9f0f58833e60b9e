"""The output record for one input."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

type Status = Literal["known", "partial", "unknown", "error"]
type ReasonCode = Literal[
    "outside_known_region",
    "ambiguous",
    "rule_conflict",
    "guard",
    "ill_conditioned",
    "no_photos",
    "numerical",
    "unreadable",
    "nothing_detected",
]
type ReasonCause = Literal[
    "novelty",
    "blank_image",
    "no_background",
    "no_change",
    "low_probability",
    "no_class",
    "not_classified",
    "high_conflict",
    "unsatisfiable",
]
"""Distinguishes the rejections that share a `ReasonCode`."""


@dataclass(slots=True)
class Reason:
    """Why no leaf class was predicted. `value` is the score that crossed the threshold `limit`, if any."""

    code: ReasonCode
    message: str
    value: float | None = None
    limit: float | None = None
    cause: ReasonCause | None = None


@dataclass(slots=True)
class Citation:
    """A statement of the rule file that supports a verdict."""

    rule: str
    file: str
    line: int
    text: str
    effect: float | None = None
    """How much it raises the log-odds of the answer. None if the statement entails the answer."""


@dataclass(slots=True)
class Verdict:
    """One record of the output. `docs/records.md` describes the fields."""

    input: str
    status: Status
    answer: str | None = None
    probability: float | None = None
    reasons: list[Reason] = field(default_factory=list)
    top: dict[str, float] = field(default_factory=dict)
    traits: dict[str, dict[str, float]] = field(default_factory=dict)
    because: list[Citation] = field(default_factory=list)
    conflict: float | None = None
    novelty: float | None = None
    condition: float | None = None
    suggestion: str | None = None
    given: dict[str, Any] | None = None
    box: list[float] | None = None
    taken: str | None = None
    p: dict[str, float] | None = None
    digest: str | None = None
    pixel_digest: str | None = None

    @classmethod
    def from_read_error(cls, name: str, message: str) -> Self:
        """Returns the verdict for the input `name`, which could not be read."""
        return cls(name, "error", reasons=[Reason("unreadable", message)])

    def record(self) -> dict[str, Any]:
        """Returns the verdict as a JSON-serializable dictionary, without unset optional fields."""
        record = _to_shallow_dict(self)
        record["reasons"] = [_to_shallow_dict(reason) for reason in self.reasons]
        record["because"] = [_to_shallow_dict(citation) for citation in self.because]
        return {key: value for key, value in record.items() if value is not None or key in _REQUIRED_FIELDS}


_REQUIRED_FIELDS = ("answer", "probability")


def _to_shallow_dict(value: Verdict | Reason | Citation) -> dict[str, Any]:
    # Not `asdict`: its deep copies would take longer than the reasoning does.
    return {name: getattr(value, name) for name in value.__slots__}
