"""Labelled images for a fitted model to predict. Those that were in its fit are predicted out of fold."""

import logging
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch

from hybrid.arrays import Indices
from hybrid.datasets.labels import LabelledImage
from hybrid.errors import HybridError
from hybrid.language.evidence import Facts
from hybrid.perception.encoders.backbone import stack_features
from hybrid.perception.heads import to_tensors
from hybrid.perception.parameters import HeadOutputs, map_arrays
from hybrid.pipeline.fitted import SplitKind, compute_fingerprints
from hybrid.pipeline.model import Model
from hybrid.training.labelled_regions import extract_labelled_regions
from hybrid.training.sample_groups import find_sample_groups
from hybrid.verdict import Verdict

logger = logging.getLogger(__name__)

_BATCH_SIZE = 512


class EvaluationSet:
    """The N regions that the model's proposer finds in the readable images.

    A region that was in the fit gets the stored outputs of the heads that were trained without it.

    Args:
        model: The model to evaluate.
        images: The labelled images.
        keep_empty: Whether an image without a region counts as one item, with the verdict `nothing_detected`.

    Raises:
        HybridError: If the rules fail a check, or no image is readable.
    """

    def __init__(self, model: Model, images: Sequence[LabelledImage], keep_empty: bool = False) -> None:
        model.verify_rules()
        model.log_region_mismatch()
        labels, features = extract_labelled_regions(images, model.backbone, model.proposer, keep_empty)
        self.unreadable = {each.name: each.error for each in features if each.error}
        for name, error in self.unreadable.items():
            logger.warning("%s: left out: %s", name, error)
        self.model = model
        self.images = [image for image, each in zip(labels, features, strict=True) if not each.error]
        self.image_features = [each for each in features if not each.error]
        if not self.images:
            raise HybridError("none of the images could be read")
        self.sample_groups = find_sample_groups(self.images, self.image_features)

        fitted_images, predictions = model.learned.images, model.learned.predictions
        fitted = np.concatenate([fitted_images.fingerprints, fitted_images.ood_fingerprints])
        by_pixels = compute_fingerprints(each.pixel_digest for each in self.image_features)
        by_file = compute_fingerprints(each.digest for each in self.image_features)  # as in format 1
        fingerprints = np.where(np.isin(by_file, fitted), by_file, by_pixels)
        has_region = np.array([each.empty_message is None for each in self.image_features])
        self.in_fit = np.isin(fingerprints, fitted) & has_region
        rows = np.flatnonzero(predictions.split_kinds == SplitKind.HELD_OUT)
        row_fingerprints = fitted_images.fingerprints[predictions.image_indices[rows]]
        row_by_fingerprint = dict(zip(row_fingerprints.tolist(), rows.tolist(), strict=True))
        self._stored_rows: Indices = np.array(
            [row_by_fingerprint.get(each, -1) for each in fingerprints.tolist()]
        )
        self._stored_rows[~has_region] = -1

    def compute_head_outputs(self) -> HeadOutputs[torch.Tensor]:
        """Returns the heads' outputs, with a row for each region."""
        classifier, is_stored = self.model.classifier, self._stored_rows >= 0
        batches = [
            classifier.heads.compute_outputs(torch.from_numpy(stack_features(batch)))
            for batch in batched(self.image_features, _BATCH_SIZE, strict=False)
        ]
        outputs = HeadOutputs(*map(torch.cat, zip(*batches, strict=True)))
        for computed, stored in zip(
            outputs, self._get_stored_outputs(self._stored_rows[is_stored]), strict=True
        ):
            computed[torch.from_numpy(is_stored)] = stored
        return outputs

    def compute_verdicts(self, given: Facts) -> list[Verdict]:
        """Returns a verdict for each region. For one that was not in the fit, it is that of `classify`."""
        classifier = self.model.classifier
        new_indices = np.flatnonzero(self._stored_rows < 0).tolist()
        new_verdicts = self.model.iter_verdicts((self.image_features[index] for index in new_indices), given)
        verdicts = dict(zip(new_indices, new_verdicts, strict=True))
        for batch in batched(np.flatnonzero(self._stored_rows >= 0).tolist(), _BATCH_SIZE, strict=False):
            rows = self._stored_rows[list(batch)]
            checks = self.model.learned.predictions.checks.select_rows(rows)
            images = [self.image_features[index] for index in batch]
            result = classifier.interpret_outputs(images, self._get_stored_outputs(rows), checks, given)
            names = [image.name for image in images]
            predicted = classifier.engine.compute_verdicts(
                result.evidence, names, False, result.network_signals
            )
            verdicts.update(zip(batch, predicted, strict=True))
        return [verdicts[index] for index in range(len(self.image_features))]

    def _get_stored_outputs(self, rows: Indices) -> HeadOutputs[torch.Tensor]:
        stored = self.model.learned.predictions.head_outputs
        outputs: HeadOutputs[torch.Tensor] = to_tensors(map_arrays(lambda array: array[rows], stored))
        return outputs
