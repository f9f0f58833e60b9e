"""Imports DIMACS CNF, the input format of SAT solvers: one trait per variable and one rule per clause."""

import logging
import os
import re
from collections.abc import Sequence
from fractions import Fraction

from hybrid.errors import HybridError
from hybrid.language.formulas import Formula, Has, Implies, Not, make_conjunction, make_disjunction
from hybrid.language.identifiers import UniqueNameGenerator
from hybrid.language.importing.literal_weights import build_weight_rules, read_literal_weights
from hybrid.language.limits import MAX_RULES
from hybrid.language.loading import read_text
from hybrid.language.statements import BOOLEAN, Rule, Rules

MAX_VARIABLES = 1_000_000

_HEADER = re.compile(r"p\s+cnf\s+([0-9]{1,18})\s+([0-9]{1,18})", re.IGNORECASE)
_NAME_COMMENT = re.compile(r"c\s+(?:var\s+)?([0-9]{1,18})[\s:=]+(\S.*)", re.IGNORECASE)
_LITERAL = re.compile(r"-?[0-9]{1,18}")
_NUMBER_PREFIX = re.compile(r"^([0-9]{1,18})[\s,;:.]+")
_PROJECTION = re.compile(r"c\s+(?:p\s+show|ind)((?:\s+[0-9]{1,18})+)", re.IGNORECASE)

logger = logging.getLogger(__name__)


def read_dimacs(
    path: str | os.PathLike[str], soft: float | None = None, names: str | os.PathLike[str] | None = None
) -> Rules:
    """Reads a DIMACS CNF file. The arguments are those of `import_rules`.

    Returns:
        Rules whose traits are named by the file `names`, by comments such as `c 7 red_light`, or else `x7`.

    Raises:
        HybridError: If the file is malformed, or exceeds `MAX_VARIABLES` or `MAX_RULES`.
    """
    lines = [line.strip() for line in read_text(path).splitlines()]
    variable_count, clauses = _parse_clauses(os.fspath(path), lines)
    _reject_projection(os.fspath(path), lines, variable_count)
    literal_weights = read_literal_weights(os.fspath(path), lines, variable_count)
    comment_names = {int(match[1]): match[2] for match in map(_NAME_COMMENT.fullmatch, lines) if match}
    variables = range(1, variable_count + 1)
    if names is not None:
        texts = _read_variable_names(names, variable_count)
    elif all(variable in comment_names for variable in variables):
        texts = [comment_names[variable] for variable in variables]
    else:
        texts = [f"x{variable}" for variable in variables]
    traits = [Has(name) for name in map(UniqueNameGenerator(), texts)]
    weight = None if soft is None else Fraction(str(soft))
    clause_rules = (Rule(_convert_clause(clause, traits), weight if clause else None) for clause in clauses)
    return Rules(
        traits={trait.trait: BOOLEAN for trait in traits},
        rules=(*clause_rules, *build_weight_rules(os.fspath(path), literal_weights, traits, weight)),
    )


def _parse_clauses(path: str, lines: Sequence[str]) -> tuple[int, list[list[int]]]:
    """Returns the number of variables, and the clauses as lists of literals."""
    variable_count = declared_clause_count = None
    clauses: list[list[int]] = [[]]
    for line_number, line in enumerate(lines, 1):
        if line == "%":  # the end marker of the SATLIB benchmarks
            break
        if not line or line[0] in "cC":
            continue
        if variable_count is None:
            if not (header := _HEADER.fullmatch(line)):
                raise HybridError(
                    f"{path}:{line_number}: expected `p cnf VARIABLES CLAUSES`, found {line[:40]!r}"
                )
            variable_count, declared_clause_count = int(header[1]), int(header[2])
            if variable_count > MAX_VARIABLES or declared_clause_count > MAX_RULES:
                limits = f"{MAX_VARIABLES:,} variables and {MAX_RULES:,} clauses"
                raise HybridError(f"{path}:{line_number}: the header exceeds the limits of {limits}")
            continue
        for word in line.split():
            if not _LITERAL.fullmatch(word) or abs(literal := int(word)) > variable_count:
                raise HybridError(
                    f"{path}:{line_number}: {word[:40]!r} is not a number "
                    f"from -{variable_count} to {variable_count}"
                )
            if literal:
                clauses[-1].append(literal)
            else:
                clauses.append([])
    if variable_count is None:
        raise HybridError(f"{path}: there is no `p cnf VARIABLES CLAUSES` line")
    is_terminated = not clauses[-1]
    if is_terminated:
        clauses.pop()
    if len(clauses) != declared_clause_count:
        raise HybridError(
            f"{path}: the `p cnf` line declares {declared_clause_count} clauses, and there are {len(clauses)}"
        )
    if not is_terminated:
        logger.warning("%s: the last clause does not end in 0; it is read as complete", path)
    return variable_count, clauses


def _reject_projection(path: str, lines: Sequence[str], variable_count: int) -> None:
    """Raise `HybridError` if `c p show` or `c ind` lines omit a variable, which changes the counts."""
    matches = {
        line_number: match
        for line_number, line in enumerate(lines, 1)
        if (match := _PROJECTION.fullmatch(line))
    }
    projected = {int(word) for match in matches.values() for word in match[1].split()}
    if matches and not projected.issuperset(range(1, variable_count + 1)):
        raise HybridError(
            f"{path}:{min(matches)}: rules cannot express a projection onto some of the variables; "
            f"delete the `c p show` and `c ind` lines to count over all {variable_count}"
        )


def _read_variable_names(path: str | os.PathLike[str], variable_count: int) -> list[str]:
    lines = [line for line in map(str.strip, read_text(path).splitlines()) if line]
    if len(lines) != variable_count:
        raise HybridError(f"{os.fspath(path)}: there are {len(lines)} names for {variable_count} variables")
    numbered = {
        int(match[1]): match.string[match.end() :] for match in map(_NUMBER_PREFIX.match, lines) if match
    }
    return [numbered[key] for key in sorted(numbered)] if len(numbered) == variable_count else lines


def _convert_clause(clause: Sequence[int], traits: Sequence[Has]) -> Formula:
    """Converts a clause such as `-1 -2 3 4` to `x1 and x2 -> x3 or x4`."""
    premises = [traits[-literal - 1] for literal in clause if literal < 0]
    conclusions = [traits[literal - 1] for literal in clause if literal > 0]
    if not premises:
        return make_disjunction(conclusions)
    return (
        Implies(make_conjunction(premises), make_disjunction(conclusions))
        if conclusions
        else Not(make_conjunction(premises))
    )
