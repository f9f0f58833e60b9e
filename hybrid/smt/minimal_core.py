"""Deletion-based minimization of unsatisfiable cores."""

import logging
from collections.abc import Callable, Sequence

from hybrid.smt.budget import UndecidedError

logger = logging.getLogger(__name__)


def find_minimal_subset[Item](
    items: Sequence[Item], is_sufficient: Callable[[list[Item]], bool]
) -> list[Item]:
    """Finds a subset that satisfies a monotone predicate and has no removable item.

    Items are deleted in chunks, which are bisected on failure, so a small result takes few calls.

    Args:
        items: The full set, which must satisfy `is_sufficient`.
        is_sufficient: The predicate. It must hold for every superset of a set for which it holds.

    Returns:
        A minimal subset, in the order of `items`.

    >>> find_minimal_subset(range(100), lambda subset: {3, 70} <= set(subset))
    [3, 70]
    """
    necessary: list[Item] = []
    chunks = [list(items)] if items else []
    while chunks:
        chunk = chunks.pop()
        if is_sufficient([item for pending_chunk in chunks for item in pending_chunk] + necessary):
            continue
        if len(chunk) == 1:
            necessary = chunk + necessary
        else:
            chunks += chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]
    return necessary


def shrink_core[Item](core: Sequence[Item], is_sufficient: Callable[[list[Item]], bool]) -> list[Item]:
    """Minimizes the core of a proved failure, which remains proved after a timeout.

    Args:
        core: Items that together cause the failure.
        is_sufficient: Whether a subset still causes it.

    Returns:
        A minimal subset or, if `is_sufficient` raises `UndecidedError`, the smallest sufficient one so far.
    """
    smallest_subset = list(core)

    def check_and_record_subset(subset: list[Item]) -> bool:
        if sufficient := is_sufficient(subset):
            smallest_subset[:] = subset
        return sufficient

    try:
        return find_minimal_subset(core, check_and_record_subset)
    except UndecidedError as error:
        logger.warning("the unsatisfiable core of a failure may not be minimal: %s", error)
        return smallest_subset
