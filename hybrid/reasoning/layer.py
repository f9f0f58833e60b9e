"""A differentiable torch layer that applies a rule file to the outputs of any network."""

import math
import os
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from hybrid.errors import UsageError
from hybrid.language.evidence import Facts, get_class_columns, get_trait_columns, read_contexts
from hybrid.language.loading import ensure_rules
from hybrid.language.statements import Rules
from hybrid.reasoning.circuit import FLOAT32_LOG_RANGE, LOG_ZERO, is_log_zero, normalize_log_weights
from hybrid.reasoning.distribution import NO_CONTEXTS, CompiledDistribution
from hybrid.reasoning.independent import IndependentTraitMarginals
from hybrid.reasoning.tensor_distribution import TensorDistribution

type _Query = Callable[[TensorDistribution, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps (K, B) and (V, B) log-likelihoods to (..., B) results and a (B,) log normalizer."""
_RANGE_TOLERANCE = 1e-5


class RuleLayer(nn.Module):
    """Maps (..., N) probabilities to their exact posteriors under a rule file. It has no parameters.

    `names` lists the N columns: `class.horse` for each leaf, `hooves` for a Boolean trait, and `size.small`
    for each value of any other. A case that no world satisfies gives zeros, with zero gradients. Results have
    the dtype and device of the input.

    Args:
        rules: Parsed rules, or the path of a rule file.
        contexts: Context values, fixed for all inputs.

    Raises:
        TooEntangled: Compilation exceeds the step budget.

    >>> from hybrid.language import parse_rules
    >>> layer = RuleLayer(parse_rules("trait rain, wet\\nrule rain -> wet"))
    >>> layer.names, layer(torch.tensor([0.9, 0.5]))
    (['rain', 'wet'], tensor([0.8182, 0.9091]))
    >>> layer.most_probable(torch.tensor([0.9, 0.4]))
    tensor([1., 1.])
    """

    _source_columns: Tensor
    _offsets: Tensor
    _signs: Tensor
    _trait_indices: Tensor

    def __init__(self, rules: Rules | str | os.PathLike[str], contexts: Facts = NO_CONTEXTS) -> None:
        super().__init__()
        self.rules = rules = ensure_rules(rules)
        classes, traits = get_class_columns(rules), get_trait_columns(rules)
        self.names = [*classes, *traits]
        self._class_count = len(classes)
        self._outputs = list(traits.values())
        self._distribution = CompiledDistribution(rules, dict(read_contexts(rules, contexts)))
        self._tensor_distributions: dict[tuple[torch.dtype, torch.device], TensorDistribution] = {}
        self._fast_paths: dict[tuple[torch.dtype, torch.device], IndependentTraitMarginals | None] = {}

        # Each likelihood is offset + sign * column: the column itself, or 1 - column for a Boolean trait's
        # false value.
        columns = {row: column for column, row in enumerate(traits.values(), len(classes))}
        rows = range(len(rules.trait_values))
        indices = {
            "_source_columns": [
                *classes.values(),
                *(columns[row if row in columns else row + 1] for row in rows),
            ],
            "_offsets": [0] * len(classes) + [row not in columns for row in rows],
            "_signs": [1] * len(classes) + [1 if row in columns else -1 for row in rows],
            "_trait_indices": [trait for trait, values in enumerate(rules.traits.values()) for _ in values],
        }
        with torch.inference_mode(False):  # inference tensors cannot be used in autograd later
            for name, numbers in indices.items():
                self.register_buffer(name, torch.tensor(numbers, dtype=torch.long), persistent=False)

    def forward(self, readings: Tensor) -> Tensor:
        """Compute the posterior marginals.

        Args:
            readings: (..., N) probabilities, in the order of `names`.

        Returns:
            (..., N) posterior of each column.

        Raises:
            UsageError: The last axis does not have N columns, or a value is outside [0, 1].
        """
        return self._evaluate_query(self._compute_marginals, readings, use_fast_path=True)

    def most_probable(self, readings: Tensor) -> Tensor:
        """Return the most probable world as (..., N) zeros and ones. It satisfies every hard rule.

        Arguments and errors are those of `forward`.
        """
        return self._evaluate_query(self._find_most_probable_world, torch.as_tensor(readings).detach())

    def semantic_loss(self, readings: Tensor) -> Tensor:
        """Return the (...) semantic loss, −log Σ_w P(w | readings) · relative_weight(w).

        The relative weight of world w is 0 if it violates a hard rule, and otherwise its soft-rule weight
        divided by the maximum in its class. Priors are not used. The loss is infinite if no world is
        possible. Arguments and errors are those of `forward`.

        Source: Xu et al. (2018), "A Semantic Loss Function for Deep Learning with Symbolic Knowledge".
        """
        return self._evaluate_query(self._compute_loss, readings)[..., 0]

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached tensors: those created under `torch.func` cannot be copied or pickled."""
        return {**super().__getstate__(), "_tensor_distributions": {}, "_fast_paths": {}}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{len(self.rules.rules)} rules, {len(self.names)} columns"

    def _compute_marginals(
        self, distribution: TensorDistribution, log_class: Tensor, log_trait: Tensor
    ) -> tuple[Tensor, Tensor]:
        upward_pass = distribution.circuit.evaluate_upward(log_trait)
        posterior, log_total = normalize_log_weights(
            log_class + distribution.log_prior + upward_pass.log_roots
        )
        return self._concatenate_columns(
            posterior, distribution.circuit.compute_marginals(upward_pass, posterior)
        ), log_total

    def _find_most_probable_world(
        self, distribution: TensorDistribution, log_class: Tensor, log_trait: Tensor
    ) -> tuple[Tensor, Tensor]:
        upward_pass = distribution.circuit.evaluate_upward(log_trait, maximize=True)
        log_max, leaf = (log_class + distribution.log_prior + upward_pass.log_roots).max(0)
        leaf_one_hot = (one_hot(leaf, len(distribution.log_prior)).T * ~is_log_zero(log_max)).to(log_trait)
        world = self._concatenate_columns(
            leaf_one_hot, distribution.circuit.compute_marginals(upward_pass, leaf_one_hot)
        )
        return world.masked_fill(log_max.isnan(), math.nan), log_max

    def _compute_loss(
        self, distribution: TensorDistribution, log_class: Tensor, log_trait: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, log_satisfied = normalize_log_weights(
            log_class + distribution.circuit.evaluate_upward(log_trait).log_roots - distribution.log_max_world
        )
        totals = log_trait.new_zeros(len(self.rules.traits), log_trait.shape[1])
        totals = totals.index_add(0, self._trait_indices, log_trait.exp()).clamp(
            min=torch.finfo(totals.dtype).tiny
        )
        loss = normalize_log_weights(log_class)[1] + totals.log().sum(0) - log_satisfied
        return loss.masked_fill(is_log_zero(log_satisfied), math.inf)[None], log_satisfied

    def _concatenate_columns(self, leaves: Tensor, values: Tensor) -> Tensor:
        columns = torch.cat([leaves[: self._class_count], values])
        columns.detach().clamp_(max=1)  # clamp rounding error without zeroing the gradient
        return columns

    def _evaluate_query(self, query: _Query, probabilities: Tensor, use_fast_path: bool = False) -> Tensor:
        probabilities = torch.as_tensor(probabilities)
        if probabilities.shape[-1:] != (len(self.names),):
            raise UsageError(
                f"`readings` has shape {tuple(probabilities.shape)}, but the last axis must have the "
                f"{len(self.names)} columns of `names`"
            )
        device = probabilities.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self._evaluate_query(query, probabilities, use_fast_path)

        dtype = torch.promote_types(probabilities.dtype, torch.float32)
        cases = probabilities.reshape(probabilities.shape[:-1].numel(), len(self.names)).to(dtype)
        results = self._compute_fast_marginals(cases) if use_fast_path else None
        if results is None:
            results = self._evaluate_with_circuit(query, cases)
        results = results.reshape(*probabilities.shape[:-1], results.shape[1]).contiguous()
        return results.to(probabilities.dtype) if probabilities.is_floating_point() else results

    def _compute_fast_marginals(self, cases: Tensor) -> Tensor | None:
        if cases.is_meta or not cases.numel():
            return None
        if (key := (cases.dtype, cases.device)) not in self._fast_paths:
            self._fast_paths[key] = IndependentTraitMarginals.from_distribution(self._distribution, cases)
        fast_path = self._fast_paths[key]
        return fast_path(cases) if fast_path else None

    def _evaluate_with_circuit(self, query: _Query, cases: Tensor) -> Tensor:
        dtype = cases.dtype
        likelihoods = cases.T.contiguous().index_select(0, self._source_columns)
        likelihoods.mul_(self._signs[:, None].to(dtype)).add_(self._offsets[:, None].to(dtype))
        # A NaN input makes `minimum` NaN, although no entry may be out of range.
        minimum = likelihoods.detach().amin().item() if cases.numel() and not cases.is_meta else 1.0
        if not minimum >= -_RANGE_TOLERANCE and len(
            out_of_range := (likelihoods < -_RANGE_TOLERANCE).nonzero()
        ):
            name = self._get_row_name(int(out_of_range[0, 0]))
            raise UsageError(f"the input for {name} lies outside [0, 1]; pass probabilities, not logits")
        if minimum >= torch.finfo(dtype).tiny:
            return self._run_query(query, likelihoods.log_())[0].T
        return self._run_query_with_zeros(query, likelihoods).T

    def _run_query(self, query: _Query, log_likelihoods: Tensor) -> tuple[Tensor, Tensor]:
        key = (log_likelihoods.dtype, log_likelihoods.device)
        if key not in self._tensor_distributions:
            self._tensor_distributions[key] = TensorDistribution(self._distribution, *key, self._outputs)
        log_class = (
            log_likelihoods[: self._class_count]
            if self._class_count
            else log_likelihoods.new_zeros(1, log_likelihoods.shape[1])
        )
        results, log_total = query(
            self._tensor_distributions[key], log_class, log_likelihoods[self._class_count :]
        )
        can_use_float64 = log_likelihoods.dtype == torch.float32 and log_likelihoods.device.type not in (
            "meta",
            "mps",
        )
        if can_use_float64 and ((log_total < -FLOAT32_LOG_RANGE) & ~is_log_zero(log_total)).any():
            results = self._run_query(query, log_likelihoods.double())[0].float()
        return results, log_total

    def _run_query_with_zeros(self, query: _Query, likelihoods: Tensor) -> Tensor:
        """Run `query` on inputs that contain zeros, where `log` has no derivative but the results do.

        A second run, at sqrt(tiny) instead of 0, supplies the gradients of the zero entries only: a world
        that a zero excludes can dominate that run, which would corrupt the other gradients.
        """
        tiny, detached = torch.finfo(likelihoods.dtype).tiny, likelihoods.detach()
        is_zero = detached < tiny
        log_detached = detached.clamp(min=0).log().clamp(min=LOG_ZERO)
        exact, log_total = self._run_query(
            query, log_detached.where(is_zero, likelihoods.masked_fill(is_zero, 1).log())
        )
        if not likelihoods.requires_grad:
            return exact
        perturbed, _ = self._run_query(
            query, (likelihoods - detached + math.sqrt(tiny)).where(is_zero, detached).log()
        )
        return exact + (perturbed - perturbed.detach()).masked_fill(is_log_zero(log_total), 0)

    def _get_row_name(self, row: int) -> str:
        return (
            self.names[row]
            if row < self._class_count
            else self.rules.trait_values[row - self._class_count][0]
        )
