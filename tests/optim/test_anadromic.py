import copy
import math

import pytest
import torch

from hybrid import Anadromic, HybridError


class Quadratic:
    """A quadratic loss with its minimum at 0 and eigenvalues from 3 to 3 × `condition_number`."""

    def __init__(self, condition_number, size=40, dtype=torch.float64):
        generator = torch.Generator().manual_seed(size)
        eigenvectors = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=dtype)).Q
        self.extremes = 3, 3 * condition_number
        self.hessian = eigenvectors * torch.linspace(*self.extremes, size, dtype=dtype) @ eigenvectors.T
        self.point = torch.randn(size, generator=generator, dtype=dtype).requires_grad_()

    def __call__(self):
        self.point.grad = None
        loss = self.point @ self.hessian @ self.point / 2
        loss.backward()
        return loss

    def measure_convergence_rate(self, optimizer, step_count):
        """Return the error reduction factor per step, after `step_count` warm-up steps."""
        errors = []
        for _ in range(2):
            for _ in range(step_count):
                optimizer.step(self)
            errors.append(self.point.norm().item())
        return (errors[1] / errors[0]) ** (1 / step_count)


@pytest.mark.parametrize("condition_number", [9, 100, 900])
def test_convergence_rates_of_sgd_momentum_and_anadromic_match_theory(condition_number):
    root, step_count = math.sqrt(condition_number), 40 * round(math.sqrt(condition_number))
    sgd_rate, momentum_rate = 1 - 2 / (1 + condition_number), 1 - 2 / (1 + root)
    factories = [
        (sgd_rate, lambda point: torch.optim.SGD(point, lr=2 / (3 + 3 * condition_number))),
        (
            momentum_rate,
            lambda point: torch.optim.SGD(point, lr=4 / (3 * (1 + root) ** 2), momentum=momentum_rate**2),
        ),
        (momentum_rate, lambda point: Anadromic(point, **Anadromic.best(3, 3 * condition_number))),
    ]
    for expected, make_optimizer in factories:
        quadratic = Quadratic(condition_number)
        assert 1 - quadratic.measure_convergence_rate(
            make_optimizer([quadratic.point]), step_count
        ) == pytest.approx(1 - expected, rel=0.02)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("size", [2, 40, 300])
def test_tuning_reaches_optimal_convergence_rate(size, dtype):
    quadratic = Quadratic(100, size, dtype)
    start, optimizer = quadratic.point.detach().clone(), Anadromic([quadratic.point])
    assert optimizer.tune(quadratic) == pytest.approx(quadratic.extremes, rel=0.1)
    assert torch.equal(quadratic.point, start)
    assert quadratic.measure_convergence_rate(optimizer, 60) == pytest.approx(0.818, abs=0.025)


def test_step_size_decreases_when_curvature_increases():
    def compute_final_gradient_norm(adaptive):
        point = torch.tensor([3.0, -2.0], dtype=torch.float64, requires_grad=True)

        def compute_loss():  # the curvature is several times higher at the minimum than at the start
            point.grad = None
            ((1 + point.square()).sqrt().sum() + 0.05 * point.square().sum()).backward()

        optimizer = Anadromic([point])
        extremes = optimizer.tune(compute_loss)
        optimizer = optimizer if adaptive else Anadromic([point], **Anadromic.best(*extremes))
        for _ in range(100):
            optimizer.step(compute_loss)
        return point.grad.norm().item()

    assert compute_final_gradient_norm(adaptive=True) < 1e-6 < 1 < compute_final_gradient_norm(adaptive=False)


def test_restarts_stop_oscillation_on_many_class_softmax():
    torch.manual_seed(0)
    label = torch.arange(120) % 40
    features = torch.eye(40, dtype=torch.float64)[label // 2 * 2] + 0.01 * torch.randn(120, 40)
    features -= features.mean(0)
    weight = torch.zeros(40, 40, dtype=torch.float64, requires_grad=True)

    def compute_loss():
        weight.grad = None
        loss = torch.nn.functional.cross_entropy(features @ weight, label) + 1e-4 * weight.square().sum()
        loss.backward()
        return loss

    optimizer = Anadromic([weight])
    for _ in range(600):
        optimizer.step(compute_loss)
    assert weight.grad.norm() < 1e-6


def test_reversed_steps_restore_previous_parameters():
    quadratic = Quadratic(100)
    optimizer, trajectory = Anadromic([quadratic.point]), []
    for _ in range(20):
        trajectory.append(quadratic.point.detach().clone())
        optimizer.step(quadratic)
    assert quadratic.point.norm() < trajectory[0].norm() / 10
    optimizer.reverse()
    for expected in reversed(trajectory):
        optimizer.step(quadratic)
        torch.testing.assert_close(quadratic.point.detach(), expected, rtol=0, atol=1e-10)
    assert optimizer.state[quadratic.point]["velocity"].norm() < 1e-9


def test_step_without_closure_visits_same_midpoints():
    first_loss, second_loss = Quadratic(100), Quadratic(100)
    with_closure, without_closure = (
        Anadromic([quadratic.point], lr=0.1, drag=2) for quadratic in (first_loss, second_loss)
    )
    for _ in range(10):
        assert second_loss().item() == pytest.approx(with_closure.step(first_loss).item())
        without_closure.step()


def test_loaded_state_dict_continues_identically():
    first_loss, second_loss = Quadratic(100), Quadratic(100)
    original, restored = Anadromic([first_loss.point]), Anadromic([second_loss.point])
    original.step(first_loss)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    second_loss.point.data.copy_(first_loss.point)
    assert original.step(first_loss) == restored.step(second_loss)
    assert torch.equal(first_loss.point, second_loss.point)


def test_frozen_and_unused_parameters_are_unchanged():
    torch.manual_seed(0)
    inputs, linear, unused = torch.randn(50, 3), torch.nn.Linear(3, 1), torch.ones(2, requires_grad=True)
    linear.bias.requires_grad_(False).fill_(5)
    optimizer = Anadromic([*linear.parameters(), unused])

    def compute_loss():
        optimizer.zero_grad()
        (linear(inputs)[:, 0] - inputs @ torch.tensor([1.0, 2, 3]) - 5).square().mean().backward()

    for _ in range(100):
        optimizer.step(compute_loss)
    assert linear.weight[0].tolist() == pytest.approx([1, 2, 3], abs=1e-3)
    assert (linear.bias.item(), unused.tolist()) == (5, [1, 1])


def test_invalid_calls_raise_descriptive_errors():
    point = torch.ones(3, requires_grad=True)
    with pytest.raises(HybridError, match="both lr and drag"):
        Anadromic([point], lr=0.1)
    with pytest.raises(HybridError, match="drag at least 0"):
        Anadromic([point], lr=0.1, drag=-1)
    with pytest.raises(HybridError, match="requires a closure"):
        Anadromic([point]).step()
    with pytest.raises(HybridError, match="no positive eigenvalue"):
        Anadromic([point]).step(lambda: point.sum().backward())
    with pytest.raises(HybridError, match="not finite"):
        Anadromic([point]).step(lambda: (-point).sqrt().sum().backward())
    assert point.tolist() == [1, 1, 1]


@pytest.mark.parametrize("condition_number", [300, 3000])
def test_tuning_in_float32_finds_small_curvatures(condition_number):
    point, curvatures = torch.ones(3, requires_grad=True), torch.tensor([1.0, 30, condition_number])
    eigenvalues = Anadromic([point]).tune(lambda: (curvatures @ point.square() / 2).backward())
    assert eigenvalues == pytest.approx((1, condition_number), rel=0.02)


def test_parameters_may_be_strided_or_have_sparse_gradients():
    convolution = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    embedding = torch.nn.Embedding(5, 2, sparse=True)
    optimizer = Anadromic([convolution.weight, embedding.weight])

    def compute_loss():
        optimizer.zero_grad()
        loss = convolution.weight.square().sum() + 5 * embedding(torch.tensor([1, 3])).square().sum()
        loss.backward()
        return loss

    assert [optimizer.step(compute_loss).item() for _ in range(30)][-1] < 1e-6
