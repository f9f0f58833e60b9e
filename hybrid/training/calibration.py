"""Infers the weights of the observation model by stochastic variational inference (SVI).

The heads share their features, so their outputs are not independent. The weights are therefore fitted
discriminatively: they maximize the posterior of the label given all outputs, through the rule file's Pyro
program, on cross-validation predictions. The guide is a mean-field normal.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import itemgetter

import pyro
import torch
from pyro.distributions.torch import LogNormal, Normal
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_median
from pyro.optim.clipped_adam import ClippedAdam
from pyro.optim.optim import PyroOptim
from torch import Tensor

from hybrid.language.statements import Rules
from hybrid.perception.observation_model import ObservationModel
from hybrid.perception.ood import LOG_ZERO, stack_ood_features
from hybrid.perception.parameters import CalibrationParameters, HeadOutputs, map_arrays
from hybrid.pipeline.fitted import SplitKind
from hybrid.reasoning.program import Program
from hybrid.training.cross_validation import CrossValidationOutputs
from hybrid.training.targets import TrainingData

_STEP_COUNT, _BATCH_SIZE = 400, 512
_MIN_LABEL_NOISE = 0.01
_NEAR_DUPLICATE_PROJECTION = 0.6
"""A left-out class whose median projection on a fitted class exceeds this is a near-duplicate of it."""


@dataclass(frozen=True)
class ScorerConstants:
    """The `CalibrationParameters` that left-out classes cannot identify. A model stores a copy."""

    min_similarity: float = 0.5
    similarity_penalty: float = 40.0
    """With two or three classes, no left-out class shows that an unrelated object is OOD."""
    max_corruption_logit: float = 3.0
    corruption_penalty: float = 2.0
    subgroup_penalty: float = 3.0
    """A wrong subgroup is an error, while answering only the group above it is not."""


DEFAULT_CONSTANTS = ScorerConstants()


@dataclass(frozen=True)
class CalibrationTargets:
    """The labels of R predictions, as sets of leaves."""

    is_true: Tensor  # (R, K)
    is_excluded: Tensor  # (R, K) the leaves that the row is conditioned not to show
    weights: Tensor  # (R,) summing to the number of independent observations


def infer_calibration_parameters(
    rules: Rules,
    data: TrainingData,
    predictions: CrossValidationOutputs,
    trait_shifts: Tensor,
    label_noise: float = 0.0,
    constants: ScorerConstants = DEFAULT_CONSTANTS,
) -> CalibrationParameters[Tensor]:
    """Fits the observation model to held-out images, left-out classes and OOD samples.

    Args:
        rules: The rules of the fit.
        data: The labels that `predictions` index.
        predictions: The outputs of heads that were not trained on the image.
        trait_shifts: (H,) stored with the result.
        label_noise: The estimated fraction of wrong labels.
        constants: The values that are not inferred.
    """
    observation_model = ObservationModel(_open_all_groups(rules), data.label_schema)
    targets = _build_targets(observation_model, data, predictions)
    is_held_out = predictions.split_kind == SplitKind.HELD_OUT
    parameters = run_svi(
        observation_model, predictions.head_outputs, targets, is_held_out, label_noise, constants
    )
    return parameters._replace(trait_shifts=trait_shifts)


def run_svi(
    observation_model: ObservationModel,
    outputs: HeadOutputs[Tensor],
    targets: CalibrationTargets,
    is_held_out: Tensor,
    label_noise: float = 0.0,
    constants: ScorerConstants = DEFAULT_CONSTANTS,
) -> CalibrationParameters[Tensor]:
    """Returns the posterior median of each weight. With few images it stays near the prior.

    The likelihood of a row is (1 - e) P(label | outputs) + e, for label noise e. The OOD weights have their
    prior on features that are standardized over the top classes of the `is_held_out` rows.
    """
    program, label_noise = Program(observation_model.rules), max(label_noise, _MIN_LABEL_NOISE)
    top_features = stack_ood_features(outputs)[is_held_out, outputs.logit[is_held_out].argmax(1)]
    median, std = top_features.median(0).values, top_features.std(0, correction=0).clamp(min=0.02)

    def sample_parameters() -> CalibrationParameters[Tensor]:
        standardized = pyro.sample(
            "ood", Normal(_to_tensor([5, 1, -1, 0]), _to_tensor([3, 1, 1, 1])).to_event(1)
        )
        slopes = standardized[1:] / std
        trait_power = pyro.sample("trait_power", LogNormal(_to_tensor(0.1).log(), 0.5))
        return CalibrationParameters(
            ood_weights=torch.cat([standardized[:1] - slopes @ median, slopes]),
            softmax_weights=pyro.sample("softmax", LogNormal(_to_tensor([1, 0.3]).log(), 0.5).to_event(1)),
            # Narrow, because hundreds of left-out images still come from only a few classes.
            group_weights=pyro.sample(
                "group", Normal(_to_tensor([-2, 2.5]), _to_tensor([0.1, 0.25])).to_event(1)
            ),
            trait_power=trait_power,
            trait_shifts=_to_tensor([]),
            min_similarity=_to_tensor(constants.min_similarity),
            similarity_penalty=_to_tensor(constants.similarity_penalty),
            max_corruption_logit=_to_tensor(constants.max_corruption_logit),
            corruption_penalty=_to_tensor(constants.corruption_penalty),
            subgroup_penalty=_to_tensor(0),  # a cost of errors, so not part of the likelihood
        )

    def score_labels() -> None:
        parameters = sample_parameters()
        rows = torch.multinomial(targets.weights, _BATCH_SIZE, replacement=True)
        likelihoods = observation_model.compute_log_likelihoods(
            map_arrays(itemgetter(rows), outputs), parameters
        )
        log_class = likelihoods.log_class.masked_fill(targets.is_excluded[rows], LOG_ZERO)
        posterior = program.log_posterior(log_class, likelihoods.log_trait).exp()
        probability = (1 - label_noise) * (posterior * targets.is_true[rows]).sum(1) + label_noise
        pyro.factor("labels", probability.log().mean() * targets.weights.sum())

    # Pyro's parameter store and torch's seed are global; the caller's are restored.
    with pyro.get_param_store().scope(), torch.random.fork_rng(devices=[]), _use_one_thread():
        torch.manual_seed(0)
        guide = AutoNormal(sample_parameters, init_loc_fn=init_to_median(num_samples=100), init_scale=0.02)
        optimizer = PyroOptim(ClippedAdam, {"lr": 0.15, "lrd": 0.02 ** (1 / _STEP_COUNT), "clip_norm": 1e9})
        svi = SVI(score_labels, guide, optimizer, Trace_ELBO())
        for _ in range(_STEP_COUNT):
            svi.step()
        fitted: CalibrationParameters[Tensor] = map_arrays(
            Tensor.detach, pyro.condition(sample_parameters, guide.median())()
        )
    return fitted._replace(subgroup_penalty=_to_tensor(constants.subgroup_penalty))


def _to_tensor(values: float | list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Steps this small gain nothing from threads, and on a busy machine each waits for the slowest."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _open_all_groups(rules: Rules) -> Rules:
    """Returns the rules with a leaf for OOD samples in every group, and with uniform priors."""
    taxonomy = rules.taxonomy
    added = {
        group: f"{group} ..."
        for group, names in taxonomy.members.items()
        if taxonomy.other_leaves.isdisjoint(names)
    }
    members = {
        **taxonomy.members,
        **{group: (*taxonomy.members[group], leaf) for group, leaf in added.items()},
    }
    opened = replace(taxonomy, members=members, other_leaves=taxonomy.other_leaves | set(added.values()))
    return replace(rules, taxonomy=opened, priors=())


def _build_targets(
    observation_model: ObservationModel, data: TrainingData, predictions: CrossValidationOutputs
) -> CalibrationTargets:
    taxonomy, training_set = observation_model.rules.taxonomy, data.training_set
    fallback, leaf_indices = observation_model.group_fallback, observation_model.leaf_indices
    is_fitted = torch.zeros(len(taxonomy.leaves), dtype=torch.bool).index_fill(0, leaf_indices, True)
    group_indices = {group: index for index, group in enumerate(taxonomy.groups)}
    ood_leaves = torch.eye(len(group_indices))[:, fallback.nearest_group_indices] * ~is_fitted  # (G, K)
    trained_mask = predictions.head_outputs.logit.isfinite()
    is_trained, has_members = trained_mask.tolist(), (trained_mask.double() @ fallback.members > 0).tolist()
    is_true = torch.zeros(len(is_trained), len(is_fitted), dtype=torch.float64)
    is_ood, class_indices = torch.ones(len(is_true), dtype=torch.bool), training_set.label.tolist()
    for row, image in enumerate(predictions.image_index.tolist()):
        if image < 0:
            is_true[row] = ood_leaves[0]
        elif class_indices[image] >= 0 and is_trained[row][class_indices[image]]:
            is_true[row, leaf_indices[class_indices[image]]], is_ood[row] = 1, False
        elif (label := data.labels[image]) and label not in taxonomy.members:
            ancestors = (group_indices[group] for group in taxonomy.lineage[label][:-1])
            is_true[row] = ood_leaves[max(group for group in ancestors if has_members[row][group])]

    # Each fitted class, and each group's OOD samples, get the same total weight, as the uniform priors say.
    sample_weights = training_set.compute_sample_weights()
    weights = sample_weights[predictions.image_index].where(
        predictions.image_index >= 0, sample_weights.median()
    )
    weights = weights * is_true.any(1)
    for rows, leaf_count in (
        (~is_ood, is_fitted.sum()),
        (is_ood, fallback.nearest_group_indices.unique().numel()),
    ):
        weights[rows] *= leaf_count / weights[rows].sum().clamp(min=1e-12)
    weights *= len(training_set.compute_cluster_ids().unique()) / weights.sum()
    # A near-duplicate of a fitted class cannot be detected as OOD, so it trains P(group | OOD) only.
    is_excluded = _find_near_duplicate_rows(predictions, training_set.label)[:, None] & is_fitted
    return CalibrationTargets(is_true, is_excluded, weights)


def _find_near_duplicate_rows(predictions: CrossValidationOutputs, class_indices: Tensor) -> Tensor:
    """Returns (R,) whether each row is of a left-out class that is a near-duplicate of a fitted one."""
    left_out = class_indices[predictions.image_index].where(predictions.split_kind == SplitKind.LEFT_OUT, -1)
    projection = predictions.head_outputs.normalized_projection.amax(1)
    classes = [
        index
        for index in left_out[left_out >= 0].unique()
        if projection[left_out == index].median() > _NEAR_DUPLICATE_PROJECTION
    ]
    return torch.isin(left_out, torch.tensor(classes, dtype=left_out.dtype))
