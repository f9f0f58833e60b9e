"""The distribution over worlds for one assignment of the contexts, as tensors."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hybrid.language.formulas import Formula
from hybrid.reasoning.circuit import CPU, Circuit, is_log_zero, make_log_column
from hybrid.reasoning.distribution import CompiledDistribution
from hybrid.reasoning.effects import StatementEffects
from hybrid.reasoning.schedule import build_schedule


class TensorDistribution:
    """The class prior, and a circuit whose K roots give the likelihood of trait evidence per class.

    Args:
        compiled: The compiled distribution.
        dtype: Floating-point type of the tensors.
        device: Device of the tensors.
        outputs: Indices of the trait values that marginals are returned for; all by default.
    """

    def __init__(
        self,
        compiled: CompiledDistribution,
        dtype: torch.dtype = torch.float64,
        device: torch.device = CPU,
        outputs: Sequence[int] | None = None,
    ) -> None:
        self.compiled = compiled
        self._formula_circuits: dict[Formula, tuple[Circuit, Tensor]] = {}
        # Tensors created in inference mode cannot be used in autograd later.
        with torch.inference_mode(False):
            schedule = build_schedule(
                compiled.compiler, [constraints.product for constraints in compiled.class_constraints]
            )
            self.circuit = Circuit(schedule, dtype, device, outputs)
            self.log_prior = make_log_column(compiled.log_prior, dtype, device)
            log_max = self.circuit.evaluate_upward(
                self.log_prior.new_zeros(schedule.value_count, 1), maximize=True
            ).log_roots
            self.log_max_world = log_max.masked_fill(is_log_zero(log_max), 0)
            """(K, 1) log probability of each class's most probable world; 0 for a class with no world."""

    @cached_property
    def effects(self) -> StatementEffects:
        return StatementEffects(self.compiled)

    def compute_trait_posterior(self, leaf: Tensor, log_trait: Tensor) -> Tensor:
        """Return (..., V) P(trait value | `leaf`, evidence) from (..., V) log-likelihoods `log_trait`."""
        shape = torch.broadcast_tensors(leaf[..., None], log_trait)[0].shape
        case_count = shape[:-1].numel()
        leaf_one_hot = one_hot(leaf.long().expand(shape[:-1]).reshape(case_count), len(self.log_prior)).to(
            log_trait
        )
        upward_pass = self.circuit.evaluate_upward(log_trait.expand(shape).reshape(case_count, shape[-1]).T)
        return self.circuit.compute_marginals(upward_pass, leaf_one_hot.T).T.reshape(shape)

    def compute_max_log_score(self, log_class: Tensor, log_trait: Tensor) -> Tensor:
        """Return (B,) log max over worlds of likelihood × weight / the maximum weight in its class."""
        log_world = self.circuit.evaluate_upward(log_trait, maximize=True).log_roots
        return (log_class + log_world - self.log_max_world).amax(0)

    def compute_formula_log_likelihood(self, formula: Formula, log_trait: Tensor) -> Tensor:
        """Return (K, B) log P(`formula`, trait evidence | class) from (V, B) log-likelihoods `log_trait`."""
        if formula not in self._formula_circuits:
            products = self.compiled.condition_on_formula(formula)
            circuit = Circuit(build_schedule(self.compiled.compiler, products))
            self._formula_circuits[formula] = (
                circuit,
                make_log_column([product.log_weight for product in products]),
            )
        circuit, log_weights = self._formula_circuits[formula]
        return circuit.evaluate_upward(log_trait).log_roots + log_weights
