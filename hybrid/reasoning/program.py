"""The Pyro program: class from the priors, traits from the rules, and a noisy prediction of each."""

import math
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions.torch import Categorical, Dirichlet
from torch import Tensor
from torch.nn.functional import one_hot

from hybrid.arrays import Floats, Indices
from hybrid.errors import UsageError, find_closest_name
from hybrid.io.text import normalize_name
from hybrid.language.evidence import CLASS, Evidence, read_contexts
from hybrid.language.formulas import Formula, Value
from hybrid.language.loading import ensure_rules
from hybrid.language.statements import Prior, Rule, Rules
from hybrid.reasoning.circuit import LOG_ZERO, UpwardPass, apply_exp_, is_log_zero, normalize_log_weights
from hybrid.reasoning.compiler import Compiler
from hybrid.reasoning.distribution import NO_CONTEXTS, CompiledDistribution, ContextValues
from hybrid.reasoning.normalized_evidence import NormalizedEvidence
from hybrid.reasoning.posterior import Posterior, snap_to_decimals
from hybrid.reasoning.tensor_distribution import TensorDistribution
from hybrid.reasoning.unsat_cores import UnsatCore, UnsatCoreFinder

_CONTEXT_CACHE_SIZE = 256
_MAX_CHUNK_ELEMENTS = 2**21
_LARGEST_BELOW_ONE = math.nextafter(1, 0)
_INFERENCE_LOCK = threading.RLock()  # Pyro's handlers are global; context states share one compiler


class Program:
    """A rule file as a probabilistic program.

    Calling it draws a sample. `observe` is the same program with the predictions observed and the traits
    marginalized out, and `believe` computes its exact posterior.

    Args:
        rules: Parsed rules, or the path of a rule file.

    Raises:
        TooEntangled: Compilation exceeds the step budget.

    >>> from hybrid.language import parse_rules
    >>> program = Program(parse_rules("classes equid {horse, zebra}\\ntrait stripes\\nrule zebra -> stripes"))
    >>> int(pyro.condition(program, {"class": torch.tensor(1)})()["stripes"])
    1
    """

    def __init__(self, rules: Rules | str | os.PathLike[str]) -> None:
        self.rules = rules = ensure_rules(rules)
        self.statements: tuple[Rule | Prior, ...] = (*rules.rules, *rules.priors)
        """The R axis of `effects`."""
        self._compiler = Compiler(rules)
        self._compile_cached = lru_cache(_CONTEXT_CACHE_SIZE)(self._compile_distribution)
        self._get_distribution(NO_CONTEXTS)

    def __reduce__(self) -> tuple[type[Program], tuple[Rules]]:
        return type(self), (self.rules,)

    def __call__(
        self, contexts: ContextValues = NO_CONTEXTS, trust: Mapping[str, float | Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Sample a world and its predictions.

        The sites `class` and `hooves` hold indices into `rules.taxonomy.leaves` and `rules.traits["hooves"]`.
        `class.reading` and `hooves.reading` hold probability vectors drawn from Dirichlet(1 + trust ·
        one_hot(index)), so the likelihood of a value is proportional to its probability to the power `trust`.

        Args:
            contexts: Context values.
            trust: Likelihood exponent for `class` and for each trait; 1 by default.

        Returns:
            The sampled values by site name.

        Raises:
            UsageError: `trust` has an unknown key, or the hard rules are unsatisfiable.
        """
        distribution, sites = (
            self._get_distribution(contexts),
            {CLASS: self.rules.taxonomy.leaves, **self.rules.traits},
        )
        exponents = _resolve_site_names(trust or {}, sites)
        if is_log_zero(distribution.log_prior).all():
            raise UsageError("cannot sample: no world satisfies all hard rules")
        world = {CLASS: self._sample_class(distribution)}
        log_sampled = torch.zeros(len(self.rules.trait_values), dtype=torch.float64)
        for trait, columns in self.rules.trait_slices.items():
            probabilities = distribution.compute_trait_posterior(world[CLASS], log_sampled)[..., columns]
            # All probabilities are 0 only if the world is already impossible; any value is then valid.
            logits = probabilities.log().where(probabilities.any(-1, keepdim=True), 0)
            world[trait] = pyro.sample(trait, Categorical(logits=logits))
            log_indicator = torch.zeros(*world[trait].shape, log_sampled.shape[-1], dtype=torch.float64)
            log_indicator[..., columns] = LOG_ZERO * (
                1 - _encode_one_hot(world[trait], len(self.rules.traits[trait]))
            )
            log_sampled = log_sampled + log_indicator
        for name, values in sites.items():
            exponent = torch.as_tensor(exponents.get(name, 1.0))[..., None]
            prediction_distribution = Dirichlet(1 + exponent * _encode_one_hot(world[name], len(values)))
            world[f"{name}.reading"] = pyro.sample(f"{name}.reading", prediction_distribution)
        return world

    def observe(
        self, log_class: Tensor, log_trait: Tensor, contexts: ContextValues = NO_CONTEXTS
    ) -> UpwardPass:
        """Run the program with observed evidence. Call it inside a plate of size B.

        The only latent site is `class`; the compiled circuit marginalizes the traits out.

        Args:
            log_class: (B, K) class log-likelihoods, equal to trust × log prediction.
            log_trait: (B, V) trait value log-likelihoods, on the same scale.
            contexts: Context values.

        Returns:
            The circuit's upward pass.

        Raises:
            UsageError: The shapes do not match the rules.
        """
        shapes = tuple(log_class.shape), tuple(log_trait.shape)
        widths = len(self.rules.taxonomy.leaves), len(self.rules.trait_values)
        if (shapes[0][1:], shapes[1][1:]) != ((widths[0],), (widths[1],)):
            message = "the log likelihoods have shapes {} and {}, but these rules need (B, {}) and (B, {})"
            raise UsageError(message.format(*shapes, *widths))
        distribution = self._get_distribution(contexts)
        leaf = self._sample_class(distribution)
        upward_pass = distribution.circuit.evaluate_upward(log_trait.T.double().clamp(min=LOG_ZERO))
        pyro.factor("class.reading", _select_leaf(log_class.T.double().clamp(min=LOG_ZERO), leaf))
        pyro.factor("traits.reading", _select_leaf(upward_pass.log_roots, leaf))
        return upward_pass

    def log_posterior(
        self, log_class: Tensor, log_trait: Tensor, contexts: ContextValues = NO_CONTEXTS
    ) -> Tensor:
        """Compute log P(class | evidence), differentiably. Arguments and errors are those of `observe`.

        Returns:
            (B, K) float64 log probabilities; all -inf for a case that no world satisfies.
        """
        log_joint, _ = self._compute_log_joint(log_class, log_trait, contexts)
        return log_joint.log_softmax(0).masked_fill(is_log_zero(log_joint), -math.inf).T

    def trait_given_class(self, contexts: ContextValues = NO_CONTEXTS) -> Floats:
        """Return (K, V) P(trait value | class) under `contexts`; 0 for a class that has no world."""
        distribution, uniform_log_trait = (
            self._get_distribution(contexts),
            torch.zeros(len(self.rules.trait_values), dtype=torch.float64),
        )
        probabilities = distribution.compute_trait_posterior(
            torch.arange(len(distribution.log_prior)), uniform_log_trait
        )
        return NormalizedEvidence.normalize_per_trait(
            self.rules, probabilities.masked_fill(is_log_zero(distribution.log_prior), 0).numpy()
        )

    def believe(self, evidence: Evidence, formulas: Sequence[Formula] = ()) -> Posterior:
        """Compute the exact posterior, P(world | evidence) ∝ P(world) · likelihood(world).

        Args:
            evidence: Log-likelihoods and contexts of B cases.
            formulas: Context-free formulas F for which `p(F)` is also computed.

        Returns:
            The marginals and the conflict. A case with a NaN or +inf log-likelihood is all NaN.

        Raises:
            UsageError: The shapes of `evidence` do not match the rules.
        """
        normalized = NormalizedEvidence(self.rules, evidence)
        leaves, traits = np.empty_like(normalized.log_class), np.empty_like(normalized.log_trait)
        conflict, impossible = np.empty(len(leaves)), np.empty(len(leaves), dtype=bool)
        formula_probabilities = {formula: np.empty(len(leaves)) for formula in formulas}
        for distribution, case_indices in self._group_by_context(evidence):
            for cases in _split_chunks(case_indices, distribution.circuit.values_per_case):
                log_class, log_trait = normalized.to_tensors(cases)
                log_joint, upward_pass = self._compute_log_joint(
                    log_class.T, log_trait.T, distribution.compiled.contexts
                )
                posterior, log_total = normalize_log_weights(log_joint)
                leaves[cases] = posterior.T
                traits[cases] = distribution.circuit.compute_marginals(upward_pass, posterior).T
                impossible[cases] = is_log_zero(log_total)
                conflict[cases] = -distribution.compute_max_log_score(log_class, log_trait).expm1()
                for formula, probability in formula_probabilities.items():
                    with _INFERENCE_LOCK:
                        log_formula = distribution.compute_formula_log_likelihood(formula, log_trait).minimum(
                            upward_pass.log_roots
                        )
                    probability[cases] = (
                        (posterior * apply_exp_(log_formula - upward_pass.log_roots)).sum(0).clamp(max=1)
                    )
        traits = NormalizedEvidence.normalize_per_trait(self.rules, traits)
        conflict = np.where(impossible, 1.0, snap_to_decimals(conflict).clip(0, _LARGEST_BELOW_ONE) + 0.0)
        for values in (leaves, traits, conflict, *formula_probabilities.values()):
            values[normalized.is_invalid] = np.nan
        impossible &= ~normalized.is_invalid
        formula_probabilities = {
            formula: snap_to_decimals(probability) for formula, probability in formula_probabilities.items()
        }
        leaves, traits, trait_probabilities = map(
            snap_to_decimals, (leaves, traits, normalized.trait_probabilities)
        )
        return Posterior(
            leaves,
            traits,
            trait_probabilities,
            conflict,
            impossible,
            evidence.contexts,
            formula_probabilities,
        )

    def effects(self, evidence: Evidence, answers: Sequence[str | None]) -> Floats:
        """Compute the log-odds of each case's answer minus its log-odds without each statement.

        Args:
            evidence: Log-likelihoods and contexts of B cases.
            answers: A class, a taxon group or None for each case.

        Returns:
            (B, R) effects: infinite if the statement makes the answer certain, 0 for a case with no answer,
            and NaN for a rule whose removal exceeds the compilation budget.
        """
        normalized = NormalizedEvidence(self.rules, evidence)
        answer_mask = np.zeros(normalized.log_class.shape, dtype=bool)
        for case, answer in enumerate(answers):
            if answer is not None:
                leaves = self.rules.taxonomy.leaf_ranges[answer]
                answer_mask[case, leaves.start : leaves.stop] = True
        effects = np.zeros((len(answer_mask), len(self.statements)))
        for distribution, case_indices in self._group_by_context(
            evidence, [answer is not None for answer in answers]
        ):
            with _INFERENCE_LOCK:
                statement_effects = distribution.effects
            for cases in _split_chunks(case_indices, statement_effects.values_per_case):
                effects[cases] = statement_effects(
                    *normalized.to_tensors(cases), torch.from_numpy(answer_mask[cases].T)
                ).T
        return effects

    def clashes(self, evidence: Evidence) -> dict[int, UnsatCore]:
        """Return, by case index, a minimal unsatisfiable core for each impossible case of `evidence`."""
        normalized = NormalizedEvidence(self.rules, evidence)
        cores: dict[int, UnsatCore] = {}
        for distribution, case_indices in self._group_by_context(evidence):
            for cases in _split_chunks(case_indices, distribution.circuit.values_per_case):
                with _INFERENCE_LOCK:
                    chunk_cores = self._core_finder.find_cores(distribution, *normalized.to_tensors(cases))
                cores |= {int(cases[case]): core for case, core in chunk_cores.items()}
        for case, core in cores.items() if evidence.class_facts else ():
            cores[case] = self._core_finder.find_class_fact_core(tuple(evidence.class_facts[case])) or core
        return cores

    def _sample_class(self, distribution: TensorDistribution) -> Tensor:
        return pyro.sample(CLASS, Categorical(logits=distribution.log_prior[:, 0], validate_args=False))

    def _compute_log_joint(
        self, log_class: Tensor, log_trait: Tensor, contexts: ContextValues
    ) -> tuple[Tensor, UpwardPass]:
        """Return the (K, B) log density of `observe` per class, blocked from enclosing Pyro handlers."""
        all_classes = torch.arange(len(self.rules.taxonomy.leaves))[:, None]
        with _INFERENCE_LOCK, poutine.block():
            conditioned = poutine.condition(self.observe, {CLASS: all_classes})
            trace: Any = poutine.trace(conditioned).get_trace(log_class, log_trait, contexts)
        sites = (site for site in trace.nodes.values() if site["type"] == "sample")
        log_joint: Any = sum(site["fn"].log_prob(site["value"]) for site in sites)
        return log_joint.clamp(min=LOG_ZERO), trace.nodes["_RETURN"]["value"]

    def _group_by_context(
        self, evidence: Evidence, case_mask: Sequence[bool] | None = None
    ) -> Iterator[tuple[TensorDistribution, Indices]]:
        for contexts, cases in evidence.group_by_contexts(case_mask):
            yield self._get_distribution(contexts), np.array(cases)

    def _get_distribution(self, contexts: ContextValues) -> TensorDistribution:
        with _INFERENCE_LOCK:
            return self._compile_cached(frozenset(contexts.items()))

    def _compile_distribution(self, state: frozenset[tuple[str, Value]]) -> TensorDistribution:
        return TensorDistribution(
            CompiledDistribution(self.rules, read_contexts(self.rules, dict(state)), self._compiler)
        )

    @cached_property
    def _core_finder(self) -> UnsatCoreFinder:
        return UnsatCoreFinder(self.rules)


def _resolve_site_names(
    trust: Mapping[str, float | Tensor], sites: Collection[str]
) -> dict[str, float | Tensor]:
    spellings = {normalize_name(site): site for site in sites}
    for name in trust:
        if normalize_name(name) not in spellings:
            hint = f"; did you mean {match}?" if (match := find_closest_name(name, sites)) else ""
            raise UsageError(f"trust key {name!r} is neither `class` nor a trait{hint}")
    return {spellings[normalize_name(name)]: exponent for name, exponent in trust.items()}


def _split_chunks(cases: Indices, values_per_case: int) -> list[Indices]:
    return np.array_split(
        cases, min(len(cases), math.ceil(len(cases) * values_per_case / _MAX_CHUNK_ELEMENTS))
    )


def _select_leaf(by_class: Tensor, leaf: Tensor) -> Tensor:
    """Index (K, B) `by_class` with each case's `leaf`, which may have leading enumeration axes."""
    leaf = leaf.expand(torch.broadcast_tensors(leaf, by_class[0])[0].shape)
    return by_class.gather(0, leaf.reshape(math.prod(leaf.shape[:-1]), leaf.shape[-1])).view(leaf.shape)


def _encode_one_hot(index: Tensor, size: int) -> Tensor:
    return one_hot(index.long(), size).double()
