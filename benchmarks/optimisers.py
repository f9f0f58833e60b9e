"""Compares five optimizers on the real heads: `python -m benchmarks.optimisers [steps] [speed]`.

`steps` gives each optimizer the same gradient and preconditioner, and counts gradient evaluations until the
loss is within `gap` of the minimum. `speed` times `minimize_objective` against scikit-learn on one core. Both
need ../shared/data.
"""

import sys
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import torch

from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.datasets.labels import read_labels
from hybrid.io.paths import get_bundled_path
from hybrid.language import read_rules
from hybrid.optim.anadromic import Anadromic
from hybrid.perception.encoders.backbone import DEFAULT_BACKBONE, Backbone, BackboneSpec
from hybrid.reasoning.program import Program
from hybrid.training.fit import extract_labelled_features
from hybrid.training.logistic import WEIGHT_DECAY, LogisticObjective, minimize_objective
from hybrid.training.sample_groups import find_sample_groups
from hybrid.training.targets import build_training_data

DATASETS = {"mammals": "photos/known/fit", "trailcam": "trap/fit.csv"}
ADAM_LEARNING_RATES = (0.1, 0.3, 1.0)


class StopOptimization(Exception):
    """Raised by the closure to end an optimization run."""


class CountingClosure:
    """An optimizer closure that counts its calls and stops at `target_loss` or `max_evaluations`."""

    def __init__(self, objective: LogisticObjective, target_loss: float, max_evaluations: int) -> None:
        self.objective, self.target_loss, self.max_evaluations = objective, target_loss, max_evaluations
        self.scaled_parameters, self.preconditioner = (
            objective.make_initial_parameters().requires_grad_(),
            objective.make_preconditioner(),
        )
        self.evaluation_count, self.loss = 0, np.inf

    @torch.no_grad()
    def __call__(self) -> torch.Tensor:
        loss, gradient = self.objective(self.scaled_parameters * self.preconditioner)
        self.scaled_parameters.grad = gradient * self.preconditioner
        self.evaluation_count, self.loss = self.evaluation_count + 1, float(loss)
        if not self.loss > self.target_loss or self.evaluation_count == self.max_evaluations:
            raise StopOptimization
        return loss

    def run_optimizer(self, make_optimizer: Callable) -> int | None:
        """Return the number of gradient evaluations to reach `target_loss`, or None if it is not reached."""
        optimizer = make_optimizer([self.scaled_parameters])
        try:
            while True:
                optimizer.step(self)
        except StopOptimization:
            return self.evaluation_count if self.loss <= self.target_loss else None


def iter_objectives() -> Iterator[tuple[str, LogisticObjective]]:
    backbone = Backbone(BackboneSpec.from_name(DEFAULT_BACKBONE))
    for name, relative_path in DATASETS.items():
        rules = read_rules(get_bundled_path("rules", f"{name}.rules"))
        images = read_labels(DATA_DIRECTORY / relative_path, rules)
        image_features = extract_labelled_features(images, backbone)
        features = np.array([extracted.features for extracted in image_features], dtype=np.float64)
        training_set = build_training_data(
            Program(rules), images, features, find_sample_groups(images, image_features).ids
        ).training_set
        yield f"{name}, classes", training_set.make_class_objective()
        yield f"{name}, traits", training_set.make_trait_objective()


def get_optimizer_factories(
    min_eigenvalue: float, max_eigenvalue: float, weight_scale: float
) -> dict[str, Callable]:
    """The first three use the optimal settings for a quadratic with the given extreme eigenvalues."""
    rate = 1 - 2 / (1 + (max_eigenvalue / min_eigenvalue) ** 0.5)
    return {
        "plain descent": lambda point: torch.optim.SGD(point, lr=2 / (min_eigenvalue + max_eigenvalue)),
        "momentum": lambda point: torch.optim.SGD(
            point, lr=(1 + rate) ** 2 / max_eigenvalue, momentum=rate**2
        ),
        "anadromic": lambda point: Anadromic(point, **Anadromic.best(min_eigenvalue, max_eigenvalue)),
        "the same, self-tuned": Anadromic,
        **{
            f"Adam {lr}": lambda point, lr=lr: torch.optim.Adam(point, lr / weight_scale)
            for lr in ADAM_LEARNING_RATES
        },
        "L-BFGS": make_lbfgs,
    }


def make_lbfgs(point: list[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.LBFGS(
        point, max_iter=500, history_size=10, tolerance_change=0, line_search_fn="strong_wolfe"
    )


def find_minimum(objective: LogisticObjective) -> torch.Tensor:
    weight, bias = minimize_objective(objective)
    return torch.cat([weight * objective.scale, bias[None]]).T


def estimate_max_eigenvalue(objective: LogisticObjective, parameters: torch.Tensor) -> float:
    closure = CountingClosure(objective, -np.inf, -1)
    closure.scaled_parameters.data.copy_(parameters / closure.preconditioner)
    return Anadromic([closure.scaled_parameters]).tune(closure)[1]


def measure_steps(*, gap: float = 1e-5, max_evaluations: int = 400) -> None:
    for name, objective in iter_objectives():
        optimum, weight_scale = find_minimum(objective), float(objective.make_preconditioner()[0])
        target_loss = float(objective(optimum)[0]) + gap
        # A shift of all biases has lower curvature, but the gradient has no component in that direction.
        min_eigenvalue = WEIGHT_DECAY * weight_scale**2
        max_eigenvalues = [
            estimate_max_eigenvalue(objective, point)
            for point in (objective.make_initial_parameters(), optimum)
        ]
        print(
            f"{name}: condition number {max_eigenvalues[0] / min_eigenvalue:.0f} at the start, "
            f"{max_eigenvalues[1] / min_eigenvalue:.0f} at the minimum"
        )
        for method, make_optimizer in get_optimizer_factories(
            min_eigenvalue, 1.02 * max(max_eigenvalues), weight_scale
        ).items():
            evaluation_count = CountingClosure(objective, target_loss, max_evaluations).run_optimizer(
                make_optimizer
            )
            print(f"  {method:22}{evaluation_count or f'over {max_evaluations}'}", flush=True)


def measure_speed(*, gap: float = 1e-5, repeats: int = 3) -> None:
    """scikit-learn uses the loosest tolerance that reaches `gap`; `minimize_objective` converges further."""
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    def measure_seconds(function: Callable, *arguments: object) -> float:
        return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeats))

    def minimize_to_target(objective: LogisticObjective, target_loss: float) -> None:
        CountingClosure(objective, target_loss, -1).run_optimizer(make_lbfgs)

    for name, objective in list(iter_objectives()):
        with threadpool_limits(1):
            torch.set_num_threads(1)
            target_loss = float(objective(find_minimum(objective))[0]) + gap
            print(f"{name}: minimize_objective {measure_seconds(minimize_objective, objective):.3f} s")
            early_stop_seconds = measure_seconds(minimize_to_target, objective, target_loss)
            print(f"{name}: the same, stopped at the gap {early_stop_seconds:.3f} s")
            if len(objective.widths) > 1:
                continue
            ones = torch.ones(len(objective.features), 1)  # applies weight decay to the bias, as in hybrid
            features = torch.cat([objective.features / objective.scale, ones], dim=1).numpy()
            data = features, objective.allowed.int().argmax(1).numpy(), objective.weights[:, 0].numpy()
            for tolerance in (1e-4, 3e-5, 1e-5, 3e-6, 1e-6):
                peer = LogisticRegression(
                    alpha=WEIGHT_DECAY, fit_intercept=False, tol=tolerance, max_iter=500
                )
                if objective(torch.tensor(peer.fit(*data).coef_))[0] <= target_loss:
                    print(f"{name}: scikit-learn {measure_seconds(peer.fit, *data):.3f} s")
                    break


if __name__ == "__main__":
    for benchmark in sys.argv[1:] or ("steps", "speed"):
        {"steps": measure_steps, "speed": measure_speed}[benchmark]()
