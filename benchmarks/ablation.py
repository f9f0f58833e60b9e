"""Removes each part of the OOD score and the group fallback in turn, on fitting data with classes left out.

python -m benchmarks.ablation [mammals signs cells karoo]

Each variant refits the observation model and the thresholds on one set of cross-validation predictions.
Left-out images named are counted at the full model's fraction of held-out images named right.
"""

import argparse
import logging
from dataclasses import replace

import numpy as np
import torch

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.io.paths import get_bundled_path
from hybrid.perception.heads import to_arrays, to_tensors
from hybrid.perception.ood import fit_novelty_quantiles
from hybrid.pipeline.threshold_evaluator import ThresholdEvaluator
from hybrid.training.calibration import ScorerConstants, infer_calibration_parameters
from hybrid.training.cross_validation import CrossValidationOutputs
from hybrid.training.heads import TrainingSet
from hybrid.training.targets import TrainingData

# Each variant gives the head outputs to replace by a constant, and the constants to change.
VARIANTS = {
    "without projection": (["normalized_projection"], {}),
    "without distance": (["log_distance"], {}),
    "without norm": (["log_norm"], {}),
    "without group contrast": (["prototype_coefficients"], {}),
    "without subgroup penalty": ([], {"subgroup_penalty": 0.0}),
}


def fit_model(name):
    if name == "mammals":
        return hybrid.load(get_bundled_path("models", "mammals"))
    return hybrid.fit(DATA_DIRECTORY / name / f"{name}.rules", DATA_DIRECTORY / name / "fit.csv")


def refit_variant(model, removed_fields, constants):
    """Returns the model with these parts removed, refitted from its stored predictions."""
    fitted, stored = model.learned, model.learned.predictions
    outputs = to_tensors(stored.head_outputs)
    outputs = outputs._replace(
        **{
            field: torch.full_like(getattr(outputs, field), getattr(outputs, field).median())
            for field in removed_fields
        }
    )
    if "normalized_projection" in removed_fields:  # SVI's near-duplicate test reads the projection
        outputs = outputs._replace(normalized_projection=torch.zeros_like(outputs.logit))
    labels, classes = (
        [[*fitted.labels, None][index] for index in fitted.images.label_indices],
        fitted.label_schema.classes,
    )
    class_indices = torch.tensor([classes.index(label) if label in classes else -1 for label in labels])
    unused = torch.zeros(len(labels), len(classes))
    training_set = TrainingSet(
        unused, class_indices, torch.tensor(fitted.images.sample_groups).long(), unused, unused, []
    )
    predictions = CrossValidationOutputs(
        outputs, torch.tensor(stored.split_kinds), torch.tensor(stored.image_indices).long()
    )
    parameters = infer_calibration_parameters(
        model.rules,
        TrainingData(training_set, fitted.label_schema, labels),
        predictions,
        torch.tensor(fitted.calibration_parameters.trait_shifts),
        constants=ScorerConstants(**constants),
    )
    fitted = replace(
        fitted,
        calibration_parameters=to_arrays(parameters, np.float64),
        novelty_quantiles=fit_novelty_quantiles(
            outputs, parameters, predictions.get_held_out_classes(class_indices)
        ),
        predictions=stored._replace(head_outputs=to_arrays(outputs, np.float32)),
    )
    return hybrid.Model(fitted, model.rules, model.backbone)


def compute_named_fraction(evaluator, scores, top_leaves, named_right):
    """Returns the fraction of left-out images above the score at which `named_right` is reached."""
    correct = np.sort(scores[evaluator.held_out & (top_leaves == evaluator.labels)])[::-1]
    threshold = correct[min(round(named_right * evaluator.held_out.sum()), len(correct)) - 1]
    return np.mean(scores[evaluator.left_out] >= threshold)


def print_row(title, model, named_right):
    evaluator = ThresholdEvaluator(model.learned, model.classifier.engine, {})
    leaves, classes = np.array(model.rules.taxonomy.leaves), model.learned.label_schema.classes
    posterior = evaluator.posterior.leaves * np.isin(leaves, classes)
    named = compute_named_fraction(evaluator, posterior.max(1), leaves[posterior.argmax(1)], named_right)
    outcomes = evaluator.compute_outcomes(model.thresholds)
    true, false = (
        np.mean((outcomes.is_group & mask)[evaluator.left_out])
        for mask in (outcomes.is_true, ~outcomes.is_true)
    )
    print(f"{title:28}{named:8.1%}{true:12.1%}{false:13.1%}", flush=True)
    return evaluator


def run_ablation(name):
    model = fit_model(name)
    named_right = model.assurance.named_right
    print(f"\n{f'{name}, {named_right:.1%} right':28}   named  true group  false group")
    evaluator = print_row("full model", model, named_right)
    for title, variant in VARIANTS.items():
        print_row(title, refit_variant(model, *variant), named_right)
    logits = to_tensors(model.learned.predictions.head_outputs).logit
    top_leaves = np.array(model.learned.label_schema.classes)[logits.argmax(1)]
    for title, scores in ("maximum softmax", logits.log_softmax(1)), ("maximum logit", logits):
        named = compute_named_fraction(evaluator, scores.amax(1).numpy(), top_leaves, named_right)
        print(f"{title:28}{named:8.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=["mammals", "signs", "cells", "karoo"])
    logging.disable(logging.WARNING)
    for data_set in parser.parse_args().data_sets:
        run_ablation(data_set)
