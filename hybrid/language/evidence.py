"""Converts facts (`hooves=0.9`, `size=small`, `class.horse=0.6`) to log-likelihoods."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hybrid.arrays import Floats, Mask
from hybrid.errors import UsageError, format_suggestion
from hybrid.io.tables import is_blank, parse_boolean, parse_number
from hybrid.io.text import normalize_name
from hybrid.language.formulas import Value
from hybrid.language.identifiers import INTEGER_PATTERN
from hybrid.language.statements import BOOLEAN, Rules

type Facts = Mapping[str, object]
"""Values by evidence name: text, bools or numbers. None and empty text mean no evidence."""

CLASS = "class"
MAX_PROBABILITY_SUM = 1.01


@dataclass(frozen=True)
class Evidence:
    """Unnormalized log-likelihoods: constant for a variable without evidence, -inf for an excluded value."""

    log_class: Floats  # (B, K)
    log_trait: Floats  # (B, V)
    contexts: Sequence[Mapping[str, Value]]  # (B,) those that were given
    class_facts: Sequence[Sequence[bytes]] = ()
    """(B,) per stated fact, K flags for the leaves it excludes, so that an unsat core can cite it. Optional.
    """

    def group_by_contexts(
        self, only: Sequence[bool] | None = None
    ) -> list[tuple[Mapping[str, Value], list[int]]]:
        """Groups the cases by their context assignment.

        Args:
            only: (B,) mask of the cases to include. By default, all.

        Returns:
            Each distinct assignment with the indices of its cases.
        """
        states: dict[frozenset[tuple[str, Value]], list[int]] = {}
        for case_index, contexts in enumerate(self.contexts):
            if only is None or only[case_index]:
                states.setdefault(frozenset(contexts.items()), []).append(case_index)
        return [(dict(state), cases) for state, cases in states.items()]


class EvidenceError(UsageError):
    """An invalid fact.

    Attributes:
        name: The evidence name.
        case: The index of the case, or None if the name itself is invalid.
    """

    def __init__(self, message: str, name: str = "", case: int | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.case = case


@dataclass(frozen=True)
class _EvidenceField:
    """The variable that an evidence name refers to, and how its cells are interpreted."""

    form: Literal["probability", "value", "categorical", "context"]
    name: str
    variable: str
    """`CLASS`, a trait or a context."""
    value_indices: range = range(0)
    """The indices of the variable's values that a `probability` or `categorical` field refers to."""


def get_trait_columns(rules: Rules) -> dict[str, int]:
    """Returns the V-axis index of each trait evidence name (`hooves`, `size.small`), in declaration order."""
    return {
        trait if value is True else f"{trait}.{value}": column
        for column, (trait, value) in enumerate(rules.trait_values)
        if value is not False
    }


def get_class_columns(rules: Rules) -> dict[str, int]:
    """Returns the K-axis index of each class evidence name (`class.horse`). Empty without `classes`."""
    return {f"{CLASS}.{leaf}": column for column, leaf in enumerate(rules.taxonomy.leaves) if leaf}


def read_evidence(rules: Rules, facts: Facts) -> Evidence:
    """Returns the evidence of one case, as `read_cases(rules, [facts])` does.

    >>> rules = Rules(traits={"size": ("small", "medium", "large")})
    >>> np.exp(read_evidence(rules, {"Size.Small": "0.7"}).log_trait)
    array([[0.7 , 0.15, 0.15]])
    """
    return read_cases(rules, [facts])


def read_cases(rules: Rules, cases: Sequence[Facts]) -> Evidence:
    """Converts the facts of B cases to evidence.

    Args:
        rules: The rules that declare the names.
        cases: The facts of each case. Cases may use different names.

    Returns:
        Log-likelihoods and contexts with one row per case.

    Raises:
        EvidenceError: If a name is undeclared or repeated, or a value is invalid.
    """
    return EvidenceReader(rules).read_columns(_transpose_cases(cases), len(cases))


def read_contexts(rules: Rules, facts: Facts) -> Mapping[str, Value]:
    """Returns the context values in `facts`, spelled as in their declarations.

    Raises:
        EvidenceError: If a name is not a context of `rules`, or a value is invalid.
    """
    declared = set(map(normalize_name, rules.contexts))
    for name in facts:
        if _normalize_key(name) not in declared:
            raise EvidenceError(
                f"the rules have no context {name!r}{format_suggestion(name, rules.contexts)}", name
            )
    return read_evidence(rules, facts).contexts[0] if facts else {}


def override_evidence(rules: Rules, evidence: Evidence, facts: Facts | Sequence[Facts]) -> Evidence:
    """Applies user-supplied facts to existing evidence.

    A trait fact replaces that trait's likelihood, a class fact multiplies the class likelihood, and a context
    fact sets the context.

    Args:
        rules: The rules that declare the names.
        evidence: The evidence of B cases. It is not modified.
        facts: One mapping for all cases, or one per case.

    Returns:
        The updated evidence.

    Raises:
        UsageError: If the number of mappings is not B, or a fact is invalid.
    """
    case_count = len(evidence.contexts)
    cases = [facts] if isinstance(facts, Mapping) else facts
    if not isinstance(facts, Mapping) and len(cases) != case_count:
        raise UsageError(f"there are facts for {len(cases)} cases, but evidence for {case_count}")
    given, stated_mask = EvidenceReader(rules).read_columns_with_mask(_transpose_cases(cases), len(cases))
    repeat_count = case_count if isinstance(facts, Mapping) else 1
    contexts, class_facts = [*given.contexts] * repeat_count, [*given.class_facts] * repeat_count
    return Evidence(
        evidence.log_class + given.log_class,
        np.where(stated_mask, given.log_trait, evidence.log_trait),
        [{**old, **new} for old, new in zip(evidence.contexts, contexts, strict=True)],
        [
            [*old, *new]
            for old, new in zip(evidence.class_facts or [()] * case_count, class_facts, strict=True)
        ],
    )


class EvidenceReader:
    """Parses facts column by column. A column holds the values of one evidence name in all cases."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._values = {CLASS: rules.taxonomy.leaves, **rules.traits, **rules.contexts}
        self._fields = {_normalize_key(field.name): field for field in _list_fields(rules)}

    def has_name(self, name: str) -> bool:
        """Returns whether `name` is an evidence name of the rules."""
        return _normalize_key(name) in self._fields

    def read_columns(self, columns: Mapping[str, Sequence[object]], case_count: int) -> Evidence:
        """Returns the evidence in `columns`, which maps evidence names to `case_count` cells each.

        Raises:
            EvidenceError: If a name is undeclared or repeated, or a cell is invalid.
        """
        return self.read_columns_with_mask(columns, case_count)[0]

    def read_columns_with_mask(
        self, columns: Mapping[str, Sequence[object]], case_count: int
    ) -> tuple[Evidence, Mask]:
        """Returns the result of `read_columns`, and a (B, V) mask of the traits that each case states."""
        rules = self._rules
        log_class = np.zeros((case_count, len(rules.taxonomy.leaves)))
        log_trait = np.zeros((case_count, len(rules.trait_values)))
        stated_mask = np.zeros(log_trait.shape, dtype=bool)
        contexts: list[dict[str, Value]] = [{} for _ in range(case_count)]
        class_facts: list[list[bytes]] = [[] for _ in range(case_count)]
        interned_facts: dict[bytes, bytes] = {}  # cases with the same fact hold one copy of it

        def multiply_likelihood(variable: str, log_likelihood: Floats) -> None:
            is_given = ~np.isnan(log_likelihood)
            target = log_class if variable == CLASS else log_trait[:, rules.trait_slices[variable]]
            np.add(target, log_likelihood, out=target, where=is_given)
            if variable != CLASS:
                stated_mask[:, rules.trait_slices[variable]] |= is_given
                return
            ruled_out = log_likelihood == -np.inf
            for case_index in np.flatnonzero(ruled_out.any(axis=1)).tolist():
                fact = ruled_out[case_index].tobytes()
                class_facts[case_index].append(interned_facts.setdefault(fact, fact))

        categorical_fields: dict[str, dict[_EvidenceField, Floats]] = defaultdict(dict)
        with np.errstate(divide="ignore"):
            for field, cells in zip(self._resolve_names(columns), columns.values(), strict=True):
                values = self._values[field.variable]
                if field.form == "context":
                    for context, index in zip(
                        contexts, _parse_value_indices(field, values, cells), strict=True
                    ):
                        if index is not None:
                            context[field.name] = values[index]
                elif field.form == "value":
                    multiply_likelihood(field.variable, _compute_value_log_likelihoods(field, values, cells))
                elif field.form == "probability":
                    multiply_likelihood(
                        field.variable, _compute_binary_log_likelihoods(field, len(values), cells)
                    )
                else:
                    categorical_fields[field.variable][field] = _parse_numbers(field.name, cells, math.inf)
            for variable, field_probabilities in categorical_fields.items():
                multiply_likelihood(
                    variable,
                    _compute_categorical_log_likelihoods(
                        variable, field_probabilities, (case_count, len(self._values[variable]))
                    ),
                )
        return Evidence(log_class, log_trait, contexts, class_facts), stated_mask

    def _resolve_names(self, names: Iterable[str]) -> list[_EvidenceField]:
        spellings: dict[_EvidenceField, str] = {}
        for name in names:
            field = self._fields.get(_normalize_key(name))
            if field is None:
                hint = format_suggestion(str(name), (candidate.name for candidate in self._fields.values()))
                raise EvidenceError(f"the rules have no class, trait or context {name!r}{hint}", name)
            if field in spellings:
                raise EvidenceError(f"{field.name} is given twice: {spellings[field]} and {name}", name)
            spellings[field] = name
        return list(spellings)


def _list_fields(rules: Rules) -> Iterable[_EvidenceField]:
    if rules.taxonomy.root:
        yield _EvidenceField("value", CLASS, CLASS)
        yield from (
            _EvidenceField("probability", name, CLASS, leaves)
            for name, leaves in rules.taxonomy.leaf_ranges.items()
        )
    for name, leaf in get_class_columns(rules).items():
        yield _EvidenceField("categorical", name, CLASS, range(leaf, leaf + 1))
    for name, column in get_trait_columns(rules).items():
        trait, value = rules.trait_values[column]
        index = column - rules.trait_slices[trait].start
        yield _EvidenceField(
            "probability" if value is True else "categorical", name, trait, range(index, index + 1)
        )
    yield from (
        _EvidenceField("value", trait, trait) for trait, values in rules.traits.items() if values != BOOLEAN
    )
    yield from (_EvidenceField("context", context, context) for context in rules.contexts)


def _transpose_cases(cases: Sequence[Facts]) -> dict[str, list[object]]:
    """Converts cases to columns. Spellings of a name use one column, unless one case has two of them."""
    columns: dict[str, list[object]] = {}
    spellings: dict[str, str] = {}
    for case_index, facts in enumerate(cases):
        for name, value in facts.items():
            spelling = spellings.setdefault(_normalize_key(name), name)
            if spelling in facts:
                spelling = name
            if spelling not in columns:
                columns[spelling] = [None] * len(cases)
            columns[spelling][case_index] = value
    return columns


# The `_compute_*` functions return (B, values) log-likelihoods, with NaN rows for cases without evidence.


def _compute_binary_log_likelihoods(
    field: _EvidenceField, value_count: int, cells: Sequence[object]
) -> Floats:
    probability = _parse_numbers(field.name, cells, 1.0)[:, None]
    return np.where(
        np.isin(np.arange(value_count), field.value_indices), np.log(probability), np.log1p(-probability)
    )


def _compute_value_log_likelihoods(
    field: _EvidenceField, values: Sequence[Value], cells: Sequence[object]
) -> Floats:
    indices = np.array(_parse_value_indices(field, values, cells), dtype=float)[:, None]
    log_likelihoods: Floats = np.where(
        np.isnan(indices), np.nan, np.where(indices == np.arange(len(values)), 0, -np.inf)
    )
    return log_likelihoods


def _compute_categorical_log_likelihoods(
    variable: str, field_probabilities: Mapping[_EvidenceField, Floats], shape: tuple[int, int]
) -> Floats:
    """Divides the remaining probability mass equally among the values that a case does not name."""
    probabilities = np.full(shape, np.nan)
    for field, numbers in field_probabilities.items():
        probabilities[:, field.value_indices.start] = numbers
    unnamed = np.isnan(probabilities)
    unnamed_count, total = unnamed.sum(axis=1), np.nansum(probabilities, axis=1)
    tolerance = (shape[1] - unnamed_count - 1) * np.finfo(float).eps  # 0.1 + 0.2 + 0.7 counts as 1
    for case_index in np.flatnonzero((unnamed_count > 0) & (total > MAX_PROBABILITY_SUM + tolerance))[:1]:
        largest_name = max(
            field_probabilities, key=lambda field: np.nan_to_num(field_probabilities[field][case_index])
        ).name
        raise EvidenceError(
            f"the probabilities of {variable} add up to {total[case_index]:g}, with {largest_name} the "
            f"largest; their sum may exceed 1 only if all {shape[1]} values are named",
            largest_name,
            int(case_index),
        )
    remainder = np.where(1 - total > tolerance, 1 - total, 0) / np.maximum(unnamed_count, 1)
    remainder[unnamed_count == shape[1]] = np.nan
    return np.log(np.where(unnamed, remainder[:, None], probabilities))


def _parse_numbers(name: str, cells: Sequence[object], maximum: float) -> Floats:
    """Returns (B,) numbers from 0 to `maximum`, with NaN for empty cells."""
    with suppress(TypeError, ValueError, OverflowError):
        numbers = np.fromiter(map(float, cells), np.float64)  # type: ignore[arg-type]
        if ((numbers >= 0) & (numbers <= maximum) & np.isfinite(numbers)).all():
            return numbers

    def parse_cell(text: str) -> float:
        if is_blank(text):
            return math.nan
        if not 0 <= (value := _parse_number_or_boolean(text)) <= maximum:
            raise ValueError
        return value

    return np.array(
        _parse_cells(name, cells, parse_cell, lambda _: "true, false or a probability from 0 to 1")
    )


def _parse_value_indices(
    field: _EvidenceField, values: Sequence[Value], cells: Sequence[object]
) -> list[int | None]:
    """Returns the index in `values` of each cell, or None for an empty cell."""
    by_text = {_normalize_key(value): index for index, value in enumerate(values)}
    by_number = {
        _parse_number_or_boolean(text): index
        for text, index in by_text.items()
        if INTEGER_PATTERN.fullmatch(text) or values == BOOLEAN
    }

    def parse_cell(text: str) -> int | None:
        if _normalize_key(text) in by_text or is_blank(text):
            return by_text.get(_normalize_key(text))
        return by_number[_parse_number_or_boolean(text) if values == BOOLEAN else parse_number(text)]

    def describe_expected(text: str) -> str:
        if values == BOOLEAN:
            return "true or false, since a context is certain"
        names = [str(value) for value in values]
        displayed = ", ".join(names[:8]) + (", …" if len(names) > 8 else "")
        return f"one of {displayed}{format_suggestion(text, names)}"

    return _parse_cells(field.name, cells, parse_cell, describe_expected)


def _parse_cells[Parsed](
    name: str,
    cells: Sequence[object],
    parse_cell: Callable[[str], Parsed],
    describe_expected: Callable[[str], str],
) -> list[Parsed]:
    texts = ["" if cell is None else str(cell) for cell in cells]
    parsed = {}
    for text in dict.fromkeys(texts):
        try:
            parsed[text] = parse_cell(normalize_name(text.strip()))
        except KeyError, ValueError:
            message = f"{name} is {text[:40]!r}, but must be {describe_expected(text)}"
            raise EvidenceError(message, name, texts.index(text)) from None
    return [parsed[text] for text in texts]


def _parse_number_or_boolean(text: str) -> float:
    stated = parse_boolean(text)
    return parse_number(text) if stated is None else float(stated)


def _normalize_key(text: object) -> str:
    return "_".join(normalize_name(str(text)).split())
