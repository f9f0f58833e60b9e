"""Converts DIMACS files and attribute tables to rule files."""

import os
from pathlib import PurePath

from hybrid.errors import HybridError, UsageError
from hybrid.language.importing.attributes import read_attributes
from hybrid.language.importing.dimacs import read_dimacs
from hybrid.language.limits import MAX_BYTES, MAX_RULES
from hybrid.language.printing import unparse

__all__ = ["import_rules"]


def import_rules(
    path: str | os.PathLike[str],
    *,
    form: str | None = None,
    soft: float | None = None,
    names: str | os.PathLike[str] | None = None,
    numbers: str | None = None,
) -> str:
    """Converts a DIMACS CNF file or a class × attribute table to a rule file.

    Args:
        path: The file to convert.
        form: `dimacs` or `table`. By default, `.cnf` and `.dimacs` files are DIMACS and others are tables.
        soft: The weight, between 0.5 and 1, of rules that would otherwise be hard.
        names: For DIMACS, a file with one variable name per line.
        numbers: For a table, whether numbers above 1 are `percent` or `values`, such as a leg count.

    Returns:
        The text of the rule file.

    Raises:
        UsageError: If an option is invalid or does not apply to `form`.
        HybridError: If the file is malformed, or the result exceeds `MAX_RULES` or `MAX_BYTES`.
    """
    form = form or ("dimacs" if PurePath(path).suffix.lower() in (".cnf", ".dimacs") else "table")
    if form not in ("dimacs", "table") or numbers not in (None, "percent", "values"):
        raise UsageError("`form` is dimacs or table, and `numbers` is percent or values")
    if soft is not None and not 0.5 < soft < 1:
        raise UsageError(f"the weight of soft rules must lie between 0.5 and 1, not {soft}")
    if (numbers if form == "dimacs" else names) is not None:
        raise UsageError("--names is for DIMACS files, and --numbers for tables")
    rules = read_dimacs(path, soft, names) if form == "dimacs" else read_attributes(path, soft, numbers)
    text = f"# Imported from {PurePath(path).name!r}.\n\n{unparse(rules)}"
    if len(rules.rules) > MAX_RULES or len(text.encode()) > MAX_BYTES:
        limits = f"{MAX_RULES:,} rules and {MAX_BYTES // 2**20} MB"
        raise HybridError(f"{os.fspath(path)}: the rule file would exceed the limits of {limits}")
    return text
