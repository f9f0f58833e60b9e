"""Groups compiled sums into a few rectangular blocks, since each tensor operation has a fixed overhead."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product

from hybrid.reasoning.compiler import Compiler, Product, Sum, multiply_products

_MAX_FLATTENED_WIDTH = 16
"""Maximum number of products in a sum after its child sums are inlined."""
_BLOCK_COST = 200
"""Overhead of one additional block, as an equivalent number of products."""
_PADDING = Product(-math.inf, ())


@dataclass(frozen=True)
class Block:
    """Sums that depend only on earlier rows and have `width` products each."""

    rows: slice
    width: int
    products: Sequence[Product]
    """The first product of every sum, then the second, and so on."""


@dataclass(frozen=True)
class Schedule:
    """Evaluation order of a table whose rows are the V trait values, zero, and each block's sums."""

    value_count: int
    row_count: int
    blocks: Sequence[Block]
    roots: Sequence[Sequence[int]]
    """For each root, the table rows whose product it is."""


def build_schedule(compiler: Compiler, roots: Sequence[Product]) -> Schedule:
    """Group the sums that `roots` depend on into blocks, in topological order.

    Args:
        compiler: The compiler that produced `roots`.
        roots: Products to evaluate. Their own weights are not part of the schedule.

    Returns:
        The schedule.
    """
    sums, levels = _flatten_sums(_find_reachable_sums(compiler.sums, roots))
    sums = _find_reachable_sums(sums, roots)
    order = sorted(sums, key=lambda sum_id: (levels[sum_id], -len(sums[sum_id])))
    rows = {sum_id: row for row, sum_id in enumerate([*range(compiler.zero_index + 1), *order])}

    def reindex_product(term: Product) -> Product:
        return Product(term.log_weight, tuple(rows[sum_id] for sum_id in term.inputs))

    blocks = []
    for _, level in groupby(order, levels.get):
        for group in _group_by_width(level, sums):
            width = len(sums[group[0]])
            padded = [sums[sum_id] + (_PADDING,) * (width - len(sums[sum_id])) for sum_id in group]
            products = [reindex_product(term) for column in zip(*padded, strict=True) for term in column]
            blocks.append(Block(slice(rows[group[0]], rows[group[-1]] + 1), width, products))
    return Schedule(compiler.zero_index, len(rows), blocks, [reindex_product(root).inputs for root in roots])


def _find_reachable_sums(sums: Mapping[int, Sum], roots: Sequence[Product]) -> dict[int, Sum]:
    reachable = {sum_id for root in roots for sum_id in root.inputs if sum_id in sums}
    queue = list(reachable)
    for sum_id in queue:
        unvisited = {
            child_id for term in sums[sum_id] for child_id in term.inputs if child_id in sums
        } - reachable
        reachable |= unvisited
        queue += unvisited
    return {sum_id: sums[sum_id] for sum_id in sorted(reachable)}


def _flatten_sums(sums: Mapping[int, Sum]) -> tuple[dict[int, Sum], dict[int, int]]:
    """Return the sums and their levels, inlining child sums where that removes a level and stays small.

    A small component becomes a table of its worlds. A circuit with many sums per level is unchanged.
    """
    levels: dict[int, int] = {}

    def get_max_child_level(terms: Sum) -> int:
        return max((levels.get(child_id, 0) for term in terms for child_id in term.inputs), default=0)

    for sum_id, terms in sums.items():
        levels[sum_id] = get_max_child_level(terms) + 1
    flattened = dict(sums)
    if len(sums) > _BLOCK_COST // 4 * max(levels.values(), default=0):
        return flattened, levels

    for sum_id, terms in sums.items():
        child_level = get_max_child_level(terms)
        factors = [
            [(Product(term.log_weight, tuple(i for i in term.inputs if levels.get(i) != child_level)),)]
            + [flattened[child_id] for child_id in term.inputs if levels.get(child_id) == child_level]
            for term in terms
        ]
        if sum(math.prod(map(len, choices)) for choices in factors) <= _MAX_FLATTENED_WIDTH:
            flattened[sum_id] = tuple(
                multiply_products(choice) for choices in factors for choice in product(*choices)
            )
        levels[sum_id] = get_max_child_level(flattened[sum_id]) + 1
    return flattened, levels


def _group_by_width(widest_first: Iterable[int], sums: Mapping[int, Sum]) -> list[list[int]]:
    groups: list[list[int]] = []
    padding = 0
    for width, equal_width_ids in groupby(widest_first, lambda sum_id: len(sums[sum_id])):
        sum_ids = list(equal_width_ids)
        padding += (len(sums[groups[-1][0]]) - width) * len(sum_ids) if groups else 0
        if not groups or padding > _BLOCK_COST:
            groups.append([])
            padding = 0
        groups[-1] += sum_ids
    return groups
