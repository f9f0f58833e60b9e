import pytest
import torch

from hybrid import Program, parse_rules
from hybrid.perception.heads import to_tensors
from hybrid.perception.label_schema import LabelSchema
from hybrid.perception.observation_model import ObservationModel
from hybrid.perception.parameters import CalibrationParameters, HeadOutputs
from hybrid.training.calibration import CalibrationTargets, run_svi

RULES = parse_rules("classes root { left { a, b, ... }, c, ... }\ntrait striped\nrule striped <-> a")
SCHEMA = LabelSchema(["a", "b", "c"], {"striped": [False, True]}, {})
ROW_COUNT = 20_000


def test_svi_recovers_the_parameters_that_generated_the_labels():
    torch.manual_seed(0)
    by_class = torch.randn(4, ROW_COUNT, 3, dtype=torch.float64)
    outputs = HeadOutputs(
        logit=by_class[0],
        normalized_projection=by_class[1],
        log_distance=by_class[2],
        prototype_similarity=torch.ones_like(by_class[0]),
        prototype_coefficients=by_class[3],
        log_norm=torch.randn(ROW_COUNT, dtype=torch.float64),
        corruption_logit=torch.full((ROW_COUNT,), -20.0, dtype=torch.float64),
        trait=2 * torch.randn(ROW_COUNT, 2, dtype=torch.float64),
    )
    # Each weight is far from the mean of its prior.
    expected = to_tensors(
        CalibrationParameters([1, 2, -0.4, 0.8], [2, 0.7], [-1.5, 1.5], 0.5, [], 0.5, 40, 3, 2, 0)
    )
    model = ObservationModel(RULES, SCHEMA)
    likelihoods = model.compute_log_likelihoods(outputs, expected)
    posterior = Program(RULES).log_posterior(likelihoods.log_class, likelihoods.log_trait).exp()
    is_true = torch.eye(posterior.shape[1])[torch.multinomial(posterior, 1)[:, 0]]
    weights = torch.full((ROW_COUNT,), 20.0, dtype=torch.float64)  # so that the narrow priors are negligible
    targets = CalibrationTargets(is_true, torch.zeros_like(is_true, dtype=torch.bool), weights)

    actual = run_svi(model, outputs, targets, weights > 0)
    for field in "ood_weights", "softmax_weights", "group_weights", "trait_power":
        assert getattr(actual, field).tolist() == pytest.approx(getattr(expected, field).tolist(), rel=0.2), (
            field
        )
