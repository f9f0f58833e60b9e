"""Class activation maps for the class and trait heads.

The pooled features are the mean of the feature map's cells, and the heads are linear in them. With contrast
weights w, bias b and feature centre c, cell f_ij has the value w · (f_ij / ‖mean(f)‖ − c) + b, so the mean
over the cells equals the head's log-odds exactly.

Source: Zhou et al. (2016), "Learning Deep Features for Discriminative Localization".
"""

from collections.abc import Iterable, Sequence

import numpy as np

from hybrid.arrays import Floats
from hybrid.io.text import normalize_name
from hybrid.language.statements import BOOLEAN
from hybrid.perception.encoders.backends import Features
from hybrid.perception.label_schema import map_classes_to_leaves
from hybrid.pipeline.model import Model


class ActivationMapper:
    """Applies a model's heads, as linear contrasts, to each cell of a feature map."""

    def __init__(self, model: Model) -> None:
        heads, label_schema, rules = model.learned.head_parameters, model.learned.label_schema, model.rules
        self._center = heads.center
        weights = {
            "class": (heads.class_weight, heads.class_bias),
            "trait": (heads.trait_weight, heads.trait_bias),
        }
        self._contrasts: dict[str, tuple[Floats, float]] = {}

        def add_contrast(name: str, head: str, columns: Sequence[int], is_positive: Sequence[bool]) -> None:
            """Store the mean logit of the `is_positive` columns minus that of the other `columns`."""
            if any(is_positive) and not all(is_positive):
                coefficients = np.where(
                    is_positive, 1 / sum(is_positive), 1 / (sum(is_positive) - len(is_positive))
                )
                weight, bias = weights[head][0][:, columns], weights[head][1][columns]
                self._contrasts[name] = weight @ coefficients, float(bias @ coefficients)

        taxonomy = rules.taxonomy
        fitted_leaves = map_classes_to_leaves(label_schema.classes, taxonomy)
        for name in taxonomy.answers:
            members = {taxonomy.leaves[leaf] for leaf in taxonomy.leaf_ranges[name]}
            add_contrast(
                name, "class", range(len(fitted_leaves)), [leaf in members for leaf in fitted_leaves]
            )

        self.traits: list[str] = []
        """Evidence names of the trait values that have an activation map."""
        traits_with_heads = {
            normalize_name(trait): trait
            for trait in rules.traits
            if trait not in model.thresholds.traits_without_heads and trait not in model.trait_predictors
        }
        start = 0
        for head, values in label_schema.traits.items():
            columns, start = range(start, start + len(values)), start + len(values)
            if trait := traits_with_heads.get(normalize_name(head)):
                for value in (True,) if rules.traits[trait] == BOOLEAN else rules.traits[trait]:
                    self.traits.append(trait if value is True else f"{trait}.{value}")
                    is_positive = [
                        normalize_name(str(head_value)) == normalize_name(str(value)) for head_value in values
                    ]
                    add_contrast(self.traits[-1], "trait", columns, is_positive)

    def compute_maps(self, feature_map: Features, names: Iterable[str]) -> dict[str, Floats]:
        """Compute activation maps from a feature map.

        Args:
            feature_map: (H, W, D) backbone output before pooling.
            names: Classes, taxon groups and trait values. Names without a head are skipped.

        Returns:
            An (H, W) map of log-odds for each name.
        """
        centered = feature_map.astype(np.float64) / np.linalg.norm(feature_map.mean((0, 1))) - self._center
        contrasts = {name: self._contrasts[name] for name in names if name in self._contrasts}
        return {name: centered @ weight + bias for name, (weight, bias) in contrasts.items()}
