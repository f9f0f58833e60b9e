"""Result types of verification."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, Self

from hybrid.language.formulas import Value
from hybrid.language.statements import Claim, Expectation, Guard, Rule, Statement
from hybrid.smt.budget import TimeBudget, UndecidedError

type CheckKind = Literal[
    "consistent",
    "reachable",
    "answerable",
    "prove",
    "possible",
    "test",
    "distinguishable",
    "redundant",
    "vacuous",
]
type CheckStatus = Literal["passed", "failed", "warning", "undecided"]
type Mixture = tuple[tuple[Fraction, Mapping[str, Value]], ...]
"""Worlds, with weights that sum to 1."""


@dataclass(frozen=True)
class Check:
    """The result of one check. The default status is undecided."""

    name: str
    kind: CheckKind
    statement: Statement | None = None
    """The statement that was checked, unless the check is about a class or the whole file."""
    status: CheckStatus = "undecided"
    message: str = ""
    blame: tuple[Statement, ...] = ()
    """The minimal core of a failure, or the statement that a warning refers to."""
    because: tuple[Statement, ...] = ()
    """For a warning, the minimal core that justifies it."""
    example: Mapping[str, Any] | None = None
    worlds: Mixture = field(default=(), repr=False)
    """The world of `example` or, for an example over signals, its posterior."""
    alike: tuple[tuple[str, ...], ...] = ()
    """The sets of indistinguishable classes."""

    @property
    def ok(self) -> bool:
        """Whether the check neither failed nor is undecided."""
        return self.status in ("passed", "warning")

    @property
    def title(self) -> str:
        """The kind, followed by the name if that differs."""
        return self.kind if self.name == self.kind else f"{self.kind} {self.name}"

    @property
    def lines(self) -> list[int]:
        """The line numbers of the statements in `blame`, without those of included files."""
        return sorted(statement.origin.line for statement in self.blame if not statement.origin.is_included)

    def mark_passed(self, message: str) -> Self:
        """Returns a passed copy with `message`."""
        return replace(self, status="passed", message=message)

    def mark_failed(self, message: str, blame: Iterable[Statement] = ()) -> Self:
        """Returns a failed copy with `message`. An empty `blame` defaults to the checked statement."""
        return replace(
            self, status="failed", message=message, blame=_sort_statements(blame) or self._own_statements
        )

    def mark_warning(self, message: str, because: Iterable[Statement] = ()) -> Self:
        """Returns a copy with the warning `message`, justified by the statements in `because`."""
        return replace(
            self,
            status="warning",
            message=message,
            blame=self._own_statements,
            because=_sort_statements(because),
        )

    def mark_undecided(self, message: str) -> Self:
        """Returns an undecided copy with `message`, without any example or core."""
        return type(self)(self.name, self.kind, self.statement, message=message)

    def attach_world(self, world: Mapping[str, Value]) -> Self:
        """Returns a copy with `world` as its example."""
        return replace(self, example=world, worlds=((Fraction(1), world),))

    @property
    def _own_statements(self) -> tuple[Statement, ...]:
        return (self.statement,) if self.statement else ()

    def record(self) -> dict[str, Any]:
        """Returns a JSON-serializable dict. `docs/verification.md` describes the fields."""
        has_signals = bool(self.worlds) and self.worlds[0][1] is not self.example
        optional_fields = {
            "statement": self.statement and _serialize_statement(self.statement),
            "included": [
                _serialize_statement(statement) for statement in self.blame if statement.origin.is_included
            ],
            "blame": list(map(_serialize_statement, self.blame)),
            "because": list(map(_serialize_statement, self.because)),
            "posterior": has_signals
            and [{"weight": float(weight), "world": world} for weight, world in self.worlds],
            "alike": list(map(list, self.alike)),
        }
        return {
            "name": self.name,
            "kind": self.kind,
            "status": self.status,
            "message": self.message,
            "lines": self.lines,
            "example": self.example,
            **{key: value for key, value in optional_fields.items() if value},
        }


@dataclass(frozen=True)
class SoftRule:
    """The probability of a soft rule given its premise, under the priors and all other rules."""

    rule: Rule
    effective: float | None
    """None if the premise is unsatisfiable, or on a timeout or an exceeded compilation budget."""
    contexts: Mapping[str, Value] = field(default_factory=dict)
    """The state of the contexts in which `effective` was computed."""

    def record(self) -> dict[str, Any]:
        """Returns a JSON-serializable dict."""
        probabilities = {"weight": float(self.rule.weight or 1), "effective": self.effective}
        return {**_serialize_statement(self.rule), **probabilities, "contexts": dict(self.contexts)}


@dataclass(frozen=True)
class VerificationReport:
    """The results of all checks of one rule file."""

    file: str
    checks: tuple[Check, ...]
    soft_rules: tuple[SoftRule, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no check failed or was left undecided."""
        return all(check.ok for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok  # so that `assert verify(…)` can fail

    def record(self) -> dict[str, Any]:
        """Returns a JSON-serializable dict."""
        return {
            "ok": self.ok,
            "checks": [{**check.record(), "file": self.file} for check in self.checks],
            "soft_rules": [soft_rule.record() for soft_rule in self.soft_rules],
        }


def run_check(budget: TimeBudget, check: Check, decide: Callable[[Check], Check]) -> Check:
    """Runs one check with a new deadline.

    Args:
        budget: The budget whose deadline is reset.
        check: The check to complete.
        decide: Returns the completed check.

    Returns:
        `decide(check)`, or an undecided check if that raises `UndecidedError`.
    """
    budget.reset_deadline()
    try:
        return decide(check)
    except UndecidedError as error:
        return check.mark_undecided(str(error))


def format_statement(statement: Statement) -> str:
    """Returns `statement` after its source location: `zoo.rules:12: rule hoofed: hooves -> ungulate`."""
    origin, label = statement.origin, f"{statement.label}: " if statement.label else ""
    keyword = statement.kind if isinstance(statement, Claim) else _KEYWORDS[type(statement)]
    return f"{origin.file}:{origin.line}: {keyword} {label}{origin.text}"


def format_assignment(values: Mapping[str, Any], digits: int = 12) -> str:
    """Formats an assignment in the syntax of a rule file.

    Args:
        values: The value of each variable or signal.
        digits: The significant digits of a float. A value that would round to 1 is not rounded.

    Returns:
        The comma-separated items.

    >>> format_assignment({"class": "cat", "hooves": False, "p(cat)": 0.9, "conflict": 0.99999}, digits=4)
    'class = cat, not hooves, p(cat) = 0.9, conflict = 0.99999'
    """

    def format_item(name: str, value: object) -> str:
        if isinstance(value, bool):
            return name if value else f"not {name}"
        rounded = f"{value:.{digits}g}" if isinstance(value, float) else None
        return f"{name} = {value if rounded is None or (rounded == '1' and value != 1) else rounded}"

    return ", ".join(format_item(name, value) for name, value in values.items())


_KEYWORDS: Mapping[type[Statement], str] = {Rule: "rule", Guard: "guard", Expectation: "test"}


def _serialize_statement(statement: Statement) -> dict[str, Any]:
    origin = statement.origin
    return {"name": statement.name, "file": origin.file, "line": origin.line, "text": origin.text}


def _sort_statements(statements: Iterable[Statement]) -> tuple[Statement, ...]:
    return tuple(
        sorted(
            statements,
            key=lambda statement: (
                statement.origin.is_included,
                statement.origin.file,
                statement.origin.line,
            ),
        )
    )
