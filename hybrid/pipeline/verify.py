"""Verifies a rule file, alone or under the thresholds of a model."""

from __future__ import annotations  # or `inspect.signature` would evaluate `Model`

import os
from typing import TYPE_CHECKING

from hybrid.errors import UsageError
from hybrid.language import Rules, ensure_rules
from hybrid.language.acceptance import Thresholds
from hybrid.language.loading import require_statements
from hybrid.verification import DEFAULT_TIMEOUT, VerificationReport, verify_rules

if TYPE_CHECKING:
    from hybrid.pipeline.model import Model


def verify(
    rules: Rules | str | os.PathLike[str] | None = None,
    thresholds: Thresholds | None = None,
    *,
    model: Model | str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    smtlib: str | os.PathLike[str] | None = None,
) -> VerificationReport:
    """Runs the built-in checks of a rule file and its `prove`, `possible` and `test` statements.

    Args:
        rules: Rules or their path; by default the model's own.
        thresholds: The fitted thresholds that an answer must meet.
        model: A model or its directory, to take the thresholds from.
        timeout: The seconds that one proof may take before it is undecided.
        smtlib: A directory to write each proof obligation into.

    Returns:
        The result of each check.

    Raises:
        UsageError: If neither `rules` nor `model` is given, or both `thresholds` and `model` are.
        RuleError: If the file is invalid or empty. A check that fails is a result, not an error.

    >>> from hybrid.language import parse_rules
    >>> report = verify(parse_rules("trait a, b\\nrule a -> b\\nprove b -> a"))
    >>> [(check.name, check.example) for check in report.checks if not check.ok]
    [('line 3', {'a': False, 'b': True})]
    """
    rules = None if rules is None else ensure_rules(rules)
    if model is not None:
        if thresholds is not None:
            raise UsageError("give `thresholds` or a `model` to take them from, not both")
        rules, thresholds = _get_rules_and_thresholds(model, rules)
    if rules is None:
        raise UsageError("give a rule file to verify, or a model")
    require_statements(rules)
    return verify_rules(rules, thresholds, timeout=timeout, smtlib=smtlib)


def _get_rules_and_thresholds(
    model: Model | str | os.PathLike[str], rules: Rules | None
) -> tuple[Rules, Thresholds]:
    from hybrid.pipeline.model import ensure_model, get_model_thresholds

    model = ensure_model(model)
    rules = rules or model.rules
    return rules, get_model_thresholds(model, rules)
