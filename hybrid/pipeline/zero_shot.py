"""Suggests a class without training images, from the rules about it and from its name."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from hybrid.arrays import Floats
from hybrid.language.evidence import Evidence
from hybrid.perception.encoders.backbone import Backbone
from hybrid.perception.pretrained_labels import PretrainedLabelMatcher
from hybrid.reasoning.program import Program
from hybrid.verdict import Reason, Verdict

_MIN_LEAD_FACTOR, _MIN_FRACTION = 1.2, 0.3
"""A suggestion leads the sum of its siblings by this factor, and has this fraction of the answer."""
_MIN_PRETRAINED_PROBABILITY = 0.5
"""The probability below which the pretrained classifier is ignored."""


class ZeroShotSuggester:
    """Adds `suggestion` to verdicts. A suggestion is never an answer."""

    def __init__(self, program: Program, zero_shot_classes: Collection[str], backbone: Backbone) -> None:
        self._program, self._taxonomy = program, program.rules.taxonomy
        self._leaf_indices = [
            index for index, leaf in enumerate(self._taxonomy.leaves) if leaf in zero_shot_classes
        ]
        self._label_matcher = PretrainedLabelMatcher(
            backbone, [self._taxonomy.leaves[index] for index in self._leaf_indices]
        )

    def add_suggestions(self, verdicts: Sequence[Verdict], evidence: Evidence, features: Floats) -> None:
        """Adds to each verdict that names no class the zero-shot class that clearly leads, if any."""
        pretrained_probabilities = np.zeros_like(evidence.log_class)
        pretrained_probabilities[:, self._leaf_indices] = self._label_matcher(features)
        pretrained_probabilities[
            (pretrained_probabilities < _MIN_PRETRAINED_PROBABILITY) | np.isneginf(evidence.log_class)
        ] = 0
        posterior = self._program.believe(_assign_fractions(evidence, pretrained_probabilities))
        for verdict, probabilities, by_name, image_features in zip(
            verdicts, posterior.leaves, pretrained_probabilities, features, strict=True
        ):
            best = (
                None if verdict.status == "known" else self._find_leading_leaf(verdict.answer, probabilities)
            )
            # Outside every known region the trait heads are unreliable, so only the name counts.
            if best is not None and (verdict.answer or by_name[best]):
                verdict.suggestion = leaf = self._taxonomy.leaves[best]
                justification = "it fits the description of"
                if by_name[best]:  # quote the label, since some of its synonyms are imprecise
                    label = self._label_matcher.predict_label(image_features)
                    justification = f'the backbone calls it "{label}", which may be'
                message = f"{justification} {leaf}, of which the model has no images"
                verdict.reasons.insert(0, Reason("no_photos", message))

    def _find_leading_leaf(self, group: str | None, probabilities: Floats) -> int | None:
        taxonomy = self._taxonomy
        within = taxonomy.leaf_ranges[group or taxonomy.root]
        best = max(
            (index for index in self._leaf_indices if index in within),
            key=probabilities.__getitem__,
            default=None,
        )
        if best is None:
            return None
        parent = taxonomy.lineage[taxonomy.leaves[best]][-2]
        siblings = probabilities[taxonomy.leaf_ranges[parent]].sum() - probabilities[best]
        threshold = max(_MIN_LEAD_FACTOR * siblings, _MIN_FRACTION * probabilities[within].sum())
        return best if probabilities[best] > threshold else None


def _assign_fractions(evidence: Evidence, fractions: Floats) -> Evidence:
    """Assigns these (B, K) fractions of the class likelihood, and rescales the remainder."""
    with np.errstate(divide="ignore", invalid="ignore"):
        rest = log_softmax(evidence.log_class, axis=1) + np.log1p(
            -fractions.sum(1, keepdims=True).clip(max=1)
        )
        return replace(evidence, log_class=np.logaddexp(rest, np.log(fractions)))
