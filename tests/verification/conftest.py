import pytest

from hybrid.language import parse_rules
from hybrid.pipeline.verify import verify


@pytest.fixture
def run_checks():
    """Verifies rule text and returns the checks by title: `run_checks(text)["reachable seal"]`."""

    def verify_text(text, thresholds=None, **options):
        return {check.title: check for check in verify(parse_rules(text), thresholds, **options).checks}

    return verify_text


@pytest.fixture
def pigeonhole_rules():
    """Pigeonhole constraints, enabled by the trait `crowded`, which are intractable for a SAT solver."""
    holes, pigeons = range(20), range(21)
    lines = ["trait crowded, " + ", ".join(f"p{p}_{h}" for p in pigeons for h in holes)]
    lines += [
        "rule crowded -> " + " and ".join(f"({' or '.join(f'p{p}_{h}' for h in holes)})" for p in pigeons)
    ]
    for h in holes:
        exclusions = (f"not (p{p}_{h} and p{q}_{h})" for p in pigeons for q in range(p))
        lines.append("rule " + " and ".join(exclusions))
    return "\n".join(lines) + "\n"
