"""Verification of rule files. z3 is imported only when a proof runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.errors import HybridError
from hybrid.language.acceptance import Thresholds
from hybrid.language.statements import Rules
from hybrid.smt.budget import DEFAULT_TIMEOUT
from hybrid.verification.cache import VerificationCacheEntry
from hybrid.verification.results import Check, SoftRule, VerificationReport, format_statement

if TYPE_CHECKING:
    from hybrid.verification.suite import CheckSuite

__all__ = [
    "DEFAULT_TIMEOUT",
    "Check",
    "SoftRule",
    "VerificationReport",
    "require_verified_rules",
    "verify_rules",
]

_MAX_DISPLAYED_FAILURES = 10


def verify_rules(
    rules: Rules,
    thresholds: Thresholds | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    smtlib: str | os.PathLike[str] | None = None,
) -> VerificationReport:
    """Runs every check of a rule file, and caches a success.

    Args:
        rules: The rules to verify.
        thresholds: A model's fitted thresholds, if any.
        timeout: The seconds after which a proof is undecided.
        smtlib: A directory to write the proof obligations to.

    Returns:
        The report. A failed check is a result, not an exception.

    Raises:
        UsageError: If `timeout` is not positive.
        HybridError: If the proof obligations cannot be written.
    """
    suite = _create_suite(rules, thresholds, timeout)
    if smtlib is not None:
        suite.export_obligations(Path(smtlib))
    report = suite.run_all_checks()
    if report.ok:
        # Lets `require_verified_rules` accept rules whose proofs exceed the default timeout.
        VerificationCacheEntry(rules, thresholds).record_success()
    return report


def require_verified_rules(rules: Rules, thresholds: Thresholds | None = None) -> None:
    """Runs the checks that can fail, unless a success is cached.

    Args:
        rules: The rules to verify.
        thresholds: A model's fitted thresholds, if any.

    Raises:
        HybridError: If a check fails or is undecided.
    """
    cache_entry = VerificationCacheEntry(rules, thresholds)
    if cache_entry.is_recorded():
        return
    if failures := [
        check for check in _create_suite(rules, thresholds).run_required_checks() if not check.ok
    ]:
        lines = [f"{rules.path or 'the rule file'} does not pass `hybrid verify`:"]
        for check in failures[:_MAX_DISPLAYED_FAILURES]:
            lines.append(f"  {check.status}: {check.title}: {check.message}".replace("\n", "\n    "))
            lines += [f"    {format_statement(statement)}" for statement in check.blame]
        if len(failures) > _MAX_DISPLAYED_FAILURES:
            lines.append(f"  and {len(failures) - _MAX_DISPLAYED_FAILURES:,} more")
        raise HybridError("\n".join(lines))
    cache_entry.record_success()


def _create_suite(
    rules: Rules, thresholds: Thresholds | None, timeout: float = DEFAULT_TIMEOUT
) -> CheckSuite:
    from hybrid.verification.suite import CheckSuite

    return CheckSuite(rules, thresholds, timeout)
