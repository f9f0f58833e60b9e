"""Turns the heads' outputs into evidence for the rules and signals for the supervisor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybrid.arrays import Floats
from hybrid.language.evidence import Evidence, Facts, override_evidence
from hybrid.perception.heads import to_tensors
from hybrid.perception.observation_model import Likelihoods, ObservationModel
from hybrid.perception.ood import LOG_ZERO, compute_novelty
from hybrid.perception.parameters import CalibrationParameters, HeadOutputs, map_arrays
from hybrid.pipeline.fitted import FittedParameters
from hybrid.reasoning.normalized_evidence import NormalizedEvidence
from hybrid.reasoning.program import Program
from hybrid.supervision.engine import NetworkSignals
from hybrid.supervision.rejections import ImageChecks, ImageRejector


class EvidenceBuilder:
    """Builds the evidence of both new images and the stored cross-validation predictions."""

    def __init__(
        self,
        program: Program,
        observation_model: ObservationModel,
        parameters: CalibrationParameters[Tensor],
        novelty_quantiles: Floats,
    ) -> None:
        self.program, self.rules, self.observation_model = program, program.rules, observation_model
        self.parameters, self._novelty_quantiles = parameters, novelty_quantiles

    @classmethod
    def from_fitted(
        cls,
        program: Program,
        fitted: FittedParameters,
        disabled_heads: Collection[str],
        external_traits: Sequence[str] = (),
    ) -> Self:
        """Returns the builder for a stored model. See `ObservationModel` for the last two arguments."""
        observation_model = ObservationModel(
            program.rules, fitted.label_schema, disabled_heads, external_traits
        )
        return cls(
            program, observation_model, to_tensors(fitted.calibration_parameters), fitted.novelty_quantiles
        )

    def build_evidence(
        self,
        outputs: HeadOutputs[Tensor],
        given: Facts | Sequence[Facts],
        parameters: CalibrationParameters[Tensor] | None = None,
    ) -> tuple[Evidence, NetworkSignals, Likelihoods]:
        """Returns the evidence with `given` applied, the signals, and the differentiable likelihoods.

        `parameters` replace the fitted ones.
        """
        parameters = parameters or self.parameters
        likelihoods = self.observation_model.compute_log_likelihoods(outputs, parameters)
        log_class, log_trait, log_predicted, ood_logits, group_probabilities = (
            tensor.detach().numpy() for tensor in likelihoods
        )
        evidence = Evidence(log_class, log_trait, [{}] * len(log_class))
        predicted = override_evidence(self.rules, replace(evidence, log_trait=log_predicted), given)

        novelty, leaves = np.ones_like(log_class), self.observation_model.leaf_indices.numpy()
        novelty[:, leaves[leaves >= 0]] = compute_novelty(ood_logits[:, leaves >= 0], self._novelty_quantiles)
        is_corrupted = (outputs.corruption_logit > parameters.max_corruption_logit).numpy()
        group_novelty = np.where(is_corrupted, 1.0, (1 - group_probabilities.T).clip(0, 1))
        signals = NetworkSignals(
            NormalizedEvidence(self.rules, predicted).trait_probabilities,
            novelty,
            dict(zip(self.rules.taxonomy.groups, group_novelty, strict=True)),
        )
        return override_evidence(self.rules, evidence, given), signals, likelihoods

    def compute_condition(
        self,
        features: Floats,
        run_heads: Callable[[Tensor], HeadOutputs[Tensor]],
        given: Facts | Sequence[Facts],
    ) -> tuple[HeadOutputs[Tensor], Floats]:
        """Returns the heads' outputs for (B, D) `features`, and (B,) `ImageChecks.condition`."""
        with torch.enable_grad():
            inputs = torch.from_numpy(features).requires_grad_()
            outputs = run_heads(inputs)
            evidence, _, likelihoods = self.build_evidence(outputs, given)
            (gradient,) = torch.autograd.grad(self._compute_log_odds(evidence, likelihoods)[1].sum(), inputs)
        condition = (gradient.norm(dim=1) * inputs.detach().norm(dim=1)).nan_to_num()
        return map_arrays(Tensor.detach, outputs), condition.numpy()

    def build_rejector(
        self,
        evidence: Evidence,
        likelihoods: Likelihoods,
        checks: ImageChecks,
        static_labels: Collection[str],
    ) -> ImageRejector:
        """Returns the image rejections for the results of `build_evidence`."""
        top_indices, log_odds = self._compute_log_odds(evidence, likelihoods)
        top_leaves = np.array(self.rules.taxonomy.leaves)[top_indices.numpy()]
        return ImageRejector(checks, top_leaves, log_odds.detach().numpy(), static_labels)

    def _compute_log_odds(self, evidence: Evidence, likelihoods: Likelihoods) -> tuple[Tensor, Tensor]:
        """Returns (B,) the top leaf and its log-odds, with a gradient wherever no given fact overrides."""
        log_class = (
            torch.from_numpy(evidence.log_class) + likelihoods.log_class - likelihoods.log_class.detach()
        )
        log_trait = torch.from_numpy(evidence.log_trait)
        log_trait = likelihoods.log_trait.where(likelihoods.log_trait == log_trait, log_trait)
        # The supervisor rejects an image with NaN outputs; here it must not fail its batch.
        log_class, log_trait = (logs.nan_to_num(neginf=-torch.inf) for logs in (log_class, log_trait))
        log_posterior = torch.empty_like(log_class)
        for contexts, rows in evidence.group_by_contexts():
            log_posterior[rows] = self.program.log_posterior(log_class[rows], log_trait[rows], contexts)
        ranked, order = log_posterior.clamp(min=LOG_ZERO).sort(dim=1, descending=True)
        return order[:, 0], ranked[:, 0] - ranked[:, 1:].logsumexp(1)
