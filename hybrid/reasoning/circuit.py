"""Evaluates a schedule on tensors: an upward pass for likelihoods and a downward pass for marginals.

The batch is the last axis, so gathering a row is one contiguous copy. Log 0 is represented by the finite
`LOG_ZERO` instead of -inf: it exponentiates to exactly 0, but `0 * LOG_ZERO` and `LOG_ZERO - LOG_ZERO` are
not NaN.

For a circuit f over likelihoods λ, the marginal of value v is λ_v · (∂f/∂λ_v) / f. Source: Darwiche (2003),
"A Differential Approach to Inference in Bayesian Networks".
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hybrid.reasoning.schedule import Schedule

LOG_ZERO = -1e30
FLOAT32_LOG_RANGE = 400
"""Above this absolute log-likelihood, float32 sums lose the fourth digit of a posterior."""
CPU = torch.device("cpu")
_MIN_DENSITY = 0.1
_CPU_CACHE_ELEMENTS = 2**18


def is_log_zero(log_values: Tensor) -> Tensor:
    """Return a mask of the `log_values` that represent zero probability."""
    return log_values < LOG_ZERO / 2


def apply_exp_(log_values: Tensor) -> Tensor:
    """Exponentiate `log_values` in place and return it."""
    # On x86, `torch.exp` is 4 times slower than `exp2`, and 30 times slower where the result underflows.
    return log_values.mul_(math.log2(math.e)).exp2_()


def make_log_column(
    values: Iterable[float], dtype: torch.dtype = torch.float64, device: torch.device = CPU
) -> Tensor:
    """Return `values` as an (N, 1) tensor, clamped below at `LOG_ZERO`."""
    return torch.tensor([max(value, LOG_ZERO) for value in values], dtype=dtype, device=device)[:, None]


def normalize_log_weights(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Normalize `log_weights` along the first axis.

    Returns:
        The probabilities (all 0 where every weight is 0) and the log of the total weight.
    """
    log_max = log_weights.detach().amax(0)
    weights = apply_exp_(log_weights - log_max)
    total = weights.sum(0)
    return weights * total.reciprocal().masked_fill(is_log_zero(log_max), 0), total.log() + log_max


class Gather:
    """A sparse 0/1 matrix product: output row i is the sum of the input rows in `index_lists[i]`."""

    def __init__(
        self, index_lists: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device
    ) -> None:
        sizes = np.fromiter(map(len, index_lists), np.int64)
        columns = np.fromiter(chain.from_iterable(index_lists), np.int64)
        self._columns = torch.as_tensor(columns, device=device)
        self._offsets = torch.as_tensor(sizes.cumsum() - sizes, device=device)
        last_column = int(columns.max(initial=-1))
        first_column = int(columns.min(initial=last_column + 1))
        self._span = slice(first_column, last_column + 1)
        self._dense = None
        if len(columns) >= _MIN_DENSITY * len(index_lists) * (last_column + 1 - first_column):
            dense = np.zeros((len(index_lists), last_column + 1 - first_column), np.float32)
            np.add.at(dense, (np.arange(len(index_lists)).repeat(sizes), columns - first_column), 1)
            self._dense = torch.as_tensor(dense, dtype=dtype, device=device)

    def __call__(self, rows: Tensor) -> Tensor:
        if not rows.shape[1]:  # `embedding_bag` fails intermittently on an empty batch
            return rows[:1].expand(len(self._offsets), 0)
        # For float32 without gradients, `embedding_bag` is faster than a dense product while `rows` fits in
        # the CPU cache.
        prefers_sparse = rows.is_cpu and rows.dtype == torch.float32 and not rows.requires_grad
        if self._dense is not None and not (
            prefers_sparse and self._dense.shape[1] * rows.shape[1] < _CPU_CACHE_ELEMENTS
        ):
            return self._dense @ rows[self._span]
        return embedding_bag(self._columns, rows, self._offsets, mode="sum")


@dataclass(frozen=True)
class UpwardPass:
    """Root values of an upward pass, and the intermediate values that the downward pass needs."""

    log_roots: Tensor  # (roots, B)
    branch_weights: Sequence[tuple[Tensor, Tensor | None]]
    """Per block: (width, sums, B) product weights and their totals, or an argmax mask and None."""


class Circuit:
    """A schedule as tensors of one dtype on one device.

    Args:
        schedule: The blocks to evaluate.
        dtype: Floating-point type of the tensors.
        device: Device of the tensors.
        outputs: Indices of the trait values that `compute_marginals` returns; all by default.
    """

    def __init__(
        self,
        schedule: Schedule,
        dtype: torch.dtype = torch.float64,
        device: torch.device = CPU,
        outputs: Sequence[int] | None = None,
    ) -> None:
        self._schedule = schedule
        self.values_per_case = (
            schedule.row_count + len(schedule.roots) + sum(len(block.products) for block in schedule.blocks)
        )
        """Tensor elements allocated per case, for choosing a batch size."""
        self._roots = Gather(schedule.roots, dtype, device)
        self._inputs = [
            Gather([p.inputs for p in block.products], dtype, device) for block in schedule.blocks
        ]
        self._log_weights = [
            make_log_column((p.log_weight for p in block.products), dtype, device)
            for block in schedule.blocks
        ]

        # In the downward pass, each row sums the flows of its parent products. Flows are ordered roots first,
        # then blocks in reverse.
        parents: list[list[int]] = [[] for _ in range(schedule.row_count)]
        products = [p.inputs for block in reversed(schedule.blocks) for p in block.products]
        for flow_index, inputs in enumerate([*schedule.roots, *products]):
            for row in inputs:
                parents[row].append(flow_index)
        self._flow_count = len(schedule.roots) + len(products)
        self._parent_gathers = [Gather(parents[block.rows], dtype, device) for block in schedule.blocks]
        outputs = range(schedule.value_count) if outputs is None else outputs
        self._value_parent_gather = Gather([parents[row] for row in outputs], dtype, device)

    def evaluate_upward(self, log_trait: Tensor, *, maximize: bool = False) -> UpwardPass:
        """Compute the log-likelihood of each root.

        Args:
            log_trait: (V, B) log-likelihoods of trait values, at least `LOG_ZERO`.
            maximize: Replace sums by maxima, which scores each root's most probable world.

        Returns:
            The root values and the branch weights for `compute_marginals`.
        """
        schedule, case_count = self._schedule, log_trait.shape[1]
        table = log_trait.new_empty(schedule.row_count, case_count)
        table[: schedule.value_count] = log_trait
        table[schedule.value_count] = LOG_ZERO
        branch_weights: list[tuple[Tensor, Tensor | None]] = []
        for block, inputs, log_weights in zip(schedule.blocks, self._inputs, self._log_weights, strict=True):
            log_products = inputs(table).add_(log_weights).unflatten(0, (block.width, -1))
            if maximize:
                table[block.rows] = log_max = log_products.amax(0)
                branch_weights.append((log_products == log_max, None))
            else:
                log_max = log_products.detach().amax(0)
                weights = apply_exp_(log_products.sub_(log_max))
                total = weights.sum(0)
                table[block.rows] = total.log().add_(log_max)
                branch_weights.append((weights, total))
        return UpwardPass(self._roots(table), branch_weights)

    def compute_marginals(self, upward_pass: UpwardPass, root_posterior: Tensor) -> Tensor:
        """Compute the marginals of trait values.

        Args:
            upward_pass: The result of `evaluate_upward`.
            root_posterior: (roots, B) posterior of each root.

        Returns:
            (outputs, B) posterior of each trait value.
        """
        flows = root_posterior.new_empty(self._flow_count, root_posterior.shape[1])
        flows[: (end := len(root_posterior))] = root_posterior
        for parents, (weights, total) in zip(
            reversed(self._parent_gathers), reversed(upward_pass.branch_weights), strict=True
        ):
            if total is None:
                flow = parents(flows) * (weights & (weights.cumsum(0) == 1))  # first argmax on ties
            else:
                flow = parents(flows).div_(total) * weights
            flow = flow.flatten(0, 1)
            flows[end : (end := end + len(flow))] = flow
        return self._value_parent_gather(flows)
