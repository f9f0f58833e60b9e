"""A rule file as plain data, after its includes are read and its names resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Literal

from hybrid.language.formulas import Formula, Truth, Value
from hybrid.language.taxonomy import Taxonomy

BOOLEAN: tuple[Value, ...] = (False, True)


@dataclass(frozen=True)
class Origin:
    """The source location of a statement. It is ignored when statements are compared."""

    file: str = ""
    line: int = 0
    text: str = ""
    """The source text on one line, without keyword, label and comments: `hooves -> ungulate`."""
    is_included: bool = False
    """Whether `file` was loaded by an `include`."""


@dataclass(frozen=True, kw_only=True)
class Statement:
    """The fields common to all statements."""

    origin: Origin = field(default=Origin(), compare=False, repr=False)
    label: str | None = None

    @property
    def name(self) -> str:
        """The label, or else the location: `line 12`, `other.rules:12`."""
        origin = self.origin
        return self.label or (f"{origin.file}:{origin.line}" if origin.is_included else f"line {origin.line}")


@dataclass(frozen=True)
class Rule(Statement):
    """A `rule` statement: a hard or soft constraint on worlds."""

    formula: Formula
    weight: Fraction | None = None
    """None for a hard rule."""


@dataclass(frozen=True)
class Prior(Statement):
    """A `prior` statement: multiplies the prior of `subject` by `weight` in contexts where `when` holds."""

    subject: str
    weight: Fraction
    when: Formula = Truth(True)  # noqa: RUF009


@dataclass(frozen=True)
class Guard(Statement):
    """A `guard` statement: a formula over signals and contexts that every answer must satisfy."""

    formula: Formula


@dataclass(frozen=True)
class Claim(Statement):
    """A `prove` or `possible` statement."""

    kind: Literal["prove", "possible"]
    formula: Formula


@dataclass(frozen=True)
class Expectation(Statement):
    """A `test` statement."""

    given: tuple[tuple[str, str], ...]
    """Evidence names and values, as `--given` takes them: `(("hooves", "true"), ("size.small", "0.7"))`."""
    formula: Formula


@dataclass(frozen=True)
class Rules:
    """The declarations and statements of a rule file and its includes."""

    taxonomy: Taxonomy = field(default_factory=Taxonomy)
    traits: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """The domain of each trait: `BOOLEAN`, or its declared values."""
    contexts: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    priors: tuple[Prior, ...] = ()
    confidence: Fraction = Fraction(4, 5)
    guards: tuple[Guard, ...] = ()
    claims: tuple[Claim, ...] = ()
    tests: tuple[Expectation, ...] = ()

    path: str = field(default="", compare=False)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The text of each file, keyed by `Origin.file`, with the main file first."""
    declaration_origins: Mapping[str, Origin] = field(default_factory=dict, compare=False, repr=False)
    """Where each class, group, trait and context was declared, and `confidence` if it was."""

    @cached_property
    def trait_values(self) -> tuple[tuple[str, Value], ...]:
        """The V axis of every array: each value of each trait, false before true."""
        return tuple((trait, value) for trait, values in self.traits.items() for value in values)

    @cached_property
    def trait_slices(self) -> Mapping[str, slice]:
        """Each trait's slice of the V axis."""
        slices, start = {}, 0
        for trait, values in self.traits.items():
            slices[trait] = slice(start, start + len(values))
            start += len(values)
        return slices
