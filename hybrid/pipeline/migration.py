"""Converts the content of a format-1 model to format 2. It needs no images.

Format 1 had a larger OOD score. Its stored cross-validation predictions hold every input of the current
one, apart from `prototype_similarity`, for which its similar `affinity` substitutes.
"""

from typing import Any

import numpy as np
import torch

from hybrid.perception.heads import to_tensors
from hybrid.perception.ood import compute_pairwise_cosine, fit_novelty_quantiles
from hybrid.perception.parameters import Array, CalibrationParameters, HeadOutputs
from hybrid.pipeline.fitted import SplitKind
from hybrid.pipeline.schema import CALIBRATION_KEYS, OUTPUT_KEYS, decode_arrays

_UNCERTIFIED_CAUSE = (
    "the model was fitted in format 1, whose calibration left out some rejections and could count dependent "
    "images as independent; fit it again"
)
_RIDGE_PENALTY = 0.01  # on standardized features; it keeps a nearly constant one from getting a large weight


def migrate_format1(document: dict[str, Any], tensors: dict[str, dict[str, Array]]) -> None:
    """Updates the parsed `model.json` and the tensor files in place. The thresholds are dropped."""
    fitted, images, rows = document["learned"], tensors["photos"], tensors["trials"]
    document["settings"] = None
    fitted |= {"independent": False, "rules_digest": None, "doubt": _UNCERTIFIED_CAUSE}
    fitted["regions"] = "fixed-camera" if fitted["fixed_camera"] else "whole-image"
    fitted["findings"] |= {"duplicates": 0, "suspect_labels": 0}

    images["suspect"] = np.zeros(len(images["label"]), bool)
    # The inputs of the image checks were not stored; these values pass them all.
    row_count = len(rows["role"])
    rows |= {"condition": np.zeros(row_count, np.float32), "contrast": np.ones(row_count, np.float32)}
    rows |= {"has_background": np.ones(row_count, bool), "has_change": np.ones(row_count, bool)}

    classes = {name: index for index, name in enumerate(fitted["vocabulary"]["classes"])}
    class_indices = np.array([*(classes.get(label, -1) for label in fitted["labels"]), -1])[images["label"]]
    heads, outputs, old_weights = tensors["heads"], tensors["readings"], tensors["trust"]
    class_sizes = np.bincount(class_indices[class_indices >= 0])
    prototypes = torch.from_numpy(heads["means"] + heads["centre"])
    heads |= {
        "pairwise_cosine": compute_pairwise_cosine(prototypes, torch.from_numpy(1 / class_sizes)).numpy(),
        "max_log_norm": np.array(heads["ceiling"][1]),
        "ridge_penalty": np.array(1.0),
        "cosine_std_offset": np.array(0.02),
    }
    outputs |= {"log_norm": outputs["manner"][:, 1].copy(), "prototype_similarity": outputs["affinity"]}
    trait_powers = old_weights["known_traits"]
    tensors["trust"] = {
        "ood_weights": _regress_ood_weights(outputs, old_weights["familiarity"]),
        "softmax_weights": old_weights["sharpness"],
        # The weights of the two old contrasts, which were correlated; clipped to the range of new fits.
        "group_weights": np.array([-2, old_weights["kinship"][2:4].sum().clip(2.5, 4)]),
        "trait_power": np.array(np.median(trait_powers) if len(trait_powers) else 0.1),
        "trait_shifts": old_weights["unseen_shift"],
        "min_similarity": np.array(0.5),
        "similarity_penalty": np.array(40.0),
        "max_corruption_logit": np.array(3.0),
        "corruption_penalty": np.array(2.0),
        "subgroup_penalty": np.array(old_weights["caution"][0]),
    }
    quantiles = fit_novelty_quantiles(
        to_tensors(decode_arrays(HeadOutputs, OUTPUT_KEYS, outputs)),
        to_tensors(decode_arrays(CalibrationParameters, CALIBRATION_KEYS, tensors["trust"])),
        torch.from_numpy(np.where(rows["role"] == SplitKind.HELD_OUT, class_indices[rows["photo"]], -1)),
    )
    tensors["regions"] = {"quantiles": quantiles}


def _regress_ood_weights(outputs: dict[str, Array], old_weights: Array) -> Array:
    """Returns the 4 weights that best reproduce the 9-term score of each row's top class."""
    rows, top = np.arange(len(outputs["logit"])), outputs["logit"].argmax(1)
    runner_up = np.sort(np.where(np.isfinite(outputs["logit"]), outputs["strength"], -1), axis=1)[:, -2]
    by_class = (outputs[key][rows, top] for key in ("reach", "strength", "distance"))
    features = np.column_stack([np.ones(len(rows)), *by_class, runner_up, outputs["manner"]])
    kept_columns = [1, 3, 6]  # projection, distance and log norm
    kept, kept_weights = features[:, kept_columns], old_weights[kept_columns]
    residual = features @ old_weights - kept @ kept_weights
    scale = kept.std(0).clip(min=0.02)
    standardized = (kept - kept.mean(0)) / scale
    gram = standardized.T @ standardized + _RIDGE_PENALTY * len(rows) * np.eye(len(kept_columns))
    slopes = np.linalg.solve(gram, standardized.T @ residual) / scale
    return np.append(residual.mean() - slopes @ kept.mean(0), kept_weights + slopes)
