"""Computes verdicts from features, for one fitted model under one rule file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid.arrays import Floats
from hybrid.language.evidence import Evidence, Facts
from hybrid.language.statements import Rules
from hybrid.perception.encoders.backbone import Backbone, ImageFeatures, stack_features
from hybrid.perception.heads import Heads, to_tensors
from hybrid.perception.parameters import HeadOutputs
from hybrid.perception.trait_predictors import TraitPredictor
from hybrid.pipeline.evidence_builder import EvidenceBuilder
from hybrid.pipeline.fitted import FittedParameters, RuleCalibration
from hybrid.pipeline.regions.roi_features import get_region
from hybrid.supervision.engine import DecisionEngine, NetworkSignals
from hybrid.supervision.rejections import ImageChecks
from hybrid.verdict import Verdict

if TYPE_CHECKING:
    from hybrid.pipeline.zero_shot import ZeroShotSuggester


def collect_image_checks(images: Sequence[ImageFeatures], condition: Floats) -> ImageChecks:
    """Returns the inputs of the image rejections."""
    regions = list(map(get_region, images))
    return ImageChecks(
        condition,
        np.array([image.contrast for image in images]),
        np.array([region.has_background for region in regions], bool),
        np.array([region.has_change for region in regions], bool),
    )


@dataclass(frozen=True)
class ForwardResult:
    """The inputs of the decision engine for a batch of images."""

    head_outputs: HeadOutputs[Tensor]
    evidence: Evidence
    network_signals: NetworkSignals
    condition: Floats
    """(B,) `ImageChecks.condition`."""


class FeatureClassifier:
    """Runs the heads, the observation model, the rules and the supervisor."""

    @torch.inference_mode(False)  # tensors made in the caller's inference mode could not enter autograd
    def __init__(
        self,
        fitted: FittedParameters,
        rules: Rules,
        calibration: RuleCalibration,
        backbone: Backbone,
        trait_predictors: Mapping[str, TraitPredictor],
    ) -> None:
        """`trait_predictors` replace the fitted heads of the traits that are their keys."""
        self.rules, self._backbone, self._trait_predictors = rules, backbone, trait_predictors
        self._fitted, self._thresholds = fitted, calibration.thresholds
        self.engine = DecisionEngine(rules, calibration.thresholds)
        self.heads = Heads(to_tensors(fitted.head_parameters))
        self.evidence_builder = EvidenceBuilder.from_fitted(
            self.engine.program, fitted, calibration.disabled_heads, list(trait_predictors)
        )

    @torch.inference_mode(False)
    def compute_verdicts(
        self, images: Sequence[ImageFeatures], given: Facts | Sequence[Facts], full_precision: bool
    ) -> list[Verdict]:
        """Returns a verdict for each of `images`, which all have features."""
        result = self.run_heads(images, given)
        names = [image.name for image in images]
        verdicts = self.engine.compute_verdicts(
            result.evidence, names, full_precision, result.network_signals
        )
        for verdict, condition in zip(verdicts, result.condition.tolist(), strict=True):
            verdict.condition = condition if full_precision else round(condition, 1)
        if self._thresholds.zero_shot_classes and any(verdict.status != "known" for verdict in verdicts):
            evidence = self._build_zero_shot_evidence(result.head_outputs, given)
            self._suggester.add_suggestions(verdicts, evidence, stack_features(images))
        return verdicts

    @torch.inference_mode(False)
    def run_heads(self, images: Sequence[ImageFeatures], given: Facts | Sequence[Facts]) -> ForwardResult:
        """Returns the evidence and signals for `images`, with `given` applied."""

        def compute_outputs(features: Tensor) -> HeadOutputs[Tensor]:
            return self._append_trait_logits(self.heads.compute_outputs(features), features, images)

        outputs, condition = self.evidence_builder.compute_condition(
            stack_features(images), compute_outputs, given
        )
        return self._build_result(outputs, collect_image_checks(images, condition), given)

    def interpret_outputs(
        self,
        images: Sequence[ImageFeatures],
        outputs: HeadOutputs[Tensor],
        checks: ImageChecks,
        given: Facts | Sequence[Facts],
    ) -> ForwardResult:
        """As `run_heads`, from the stored `outputs` and `checks` of images that were in the fit."""
        features = torch.from_numpy(stack_features(images))
        return self._build_result(self._append_trait_logits(outputs, features, images), checks, given)

    def _append_trait_logits(
        self, outputs: HeadOutputs[Tensor], features: Tensor, images: Sequence[ImageFeatures]
    ) -> HeadOutputs[Tensor]:
        logits = [predictor.predict_logits(features, images) for predictor in self._trait_predictors.values()]
        return outputs._replace(trait=torch.cat([outputs.trait, *logits], dim=1))

    def _build_result(
        self, outputs: HeadOutputs[Tensor], checks: ImageChecks, given: Facts | Sequence[Facts]
    ) -> ForwardResult:
        evidence, signals, likelihoods = self.evidence_builder.build_evidence(outputs, given)
        rejector = self.evidence_builder.build_rejector(
            evidence, likelihoods, checks, self._fitted.findings["still"]
        )
        signals = replace(signals, rejections=partial(rejector.build_rejections, self._thresholds))
        return ForwardResult(outputs, evidence, signals, checks.condition.astype(float))

    @cached_property
    def _suggester(self) -> ZeroShotSuggester:
        from hybrid.pipeline.zero_shot import ZeroShotSuggester

        return ZeroShotSuggester(self.engine.program, self._thresholds.zero_shot_classes, self._backbone)

    def _build_zero_shot_evidence(
        self, outputs: HeadOutputs[Tensor], given: Facts | Sequence[Facts]
    ) -> Evidence:
        """A suggestion has no guarantee, so traits get an exponent of 1, and subgroups no penalty."""
        fitted = self.evidence_builder.parameters
        parameters = fitted._replace(
            subgroup_penalty=torch.zeros_like(fitted.subgroup_penalty),
            trait_power=torch.ones_like(fitted.trait_power),
        )
        shifts = pad(fitted.trait_shifts, (0, outputs.trait.shape[1] - len(fitted.trait_shifts)))
        return self.evidence_builder.build_evidence(
            outputs._replace(trait=outputs.trait + shifts), given, parameters
        )[0]
