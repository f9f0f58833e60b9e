"""Kahan's anadromic gradient descent: a time-reversible integrator of damped momentum dynamics."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from hybrid.errors import UsageError

_MAX_LANCZOS_STEPS = 200
_EIGENVALUE_TOLERANCE = 0.01
_STABILITY_MARGIN = 1.02  # the optimal step is on the stability boundary, so overestimate the curvature
_STALL_STEP_FACTOR = 4  # times 1 + √C steps, in which a quadratic's error shrinks 3,000-fold
_MAX_RESTARTS = 10  # bounded because the loss also stalls at the minimum
_CURVATURE_GROWTH_FACTOR = 2.0  # anticipates further growth after the curvature increases


class Anadromic(torch.optim.Optimizer):
    """Gradient descent with momentum, whose steps are reversible. For step size h, damping μ and gradient g:

        W = w + v·h/2;    v ← v − (g(W) + μ·v)·h / (1 + μ·h/2);    w ← W + v·h/2

    Without `lr` and `drag`, the first step estimates the Hessian's extreme eigenvalues and selects the values
    with convergence rate 1 − 2/(1 + √C) per step at condition number C. They are adjusted if the curvature
    increases or the loss stalls, so the loss must be deterministic (no random minibatches).

    Args:
        params: Parameters or parameter groups.
        lr: Step size h.
        drag: Damping μ.

    Raises:
        UsageError: Only one of `lr` and `drag` is given, one is not finite, or `drag` is negative.

    >>> point = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> optimizer = Anadromic([point])
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = point[0] ** 2 + 100 * point[1] ** 2
    ...     loss.backward()
    ...     return loss
    >>> losses = [optimizer.step(closure).item() for _ in range(60)]
    >>> losses[-1] < 1e-6
    True
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float | None = None,
        drag: float | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "drag": drag})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        step_size, damping = (param_group.get(key, self.defaults[key]) for key in ("lr", "drag"))
        if (step_size is None) != (damping is None):
            raise UsageError("pass both lr and drag, or neither to tune them automatically")
        if step_size is not None and not (math.isfinite(step_size) and 0 <= damping < math.inf):
            raise UsageError(f"lr must be finite and drag at least 0, got lr={step_size}, drag={damping}")
        super().add_param_group(param_group)

    @staticmethod
    def best(smallest: float, largest: float) -> dict[str, float]:
        """Return the optimal `lr` and `drag` for a quadratic with extreme eigenvalues a and b.

        These are h = 2 / √(a + b) and μ = 2 √(a·b / (a + b)), for a = `smallest` and b = `largest`.
        """
        total = smallest + largest
        return {"lr": 2 / math.sqrt(total), "drag": 2 * math.sqrt(smallest * largest / total)}

    @torch.no_grad()
    def tune(self, closure: Callable[[], Any]) -> tuple[float, float]:
        """Set `lr` and `drag` from the Hessian at the current parameters.

        Calling it again after the curvature has decreased speeds up convergence.

        Args:
            closure: Computes a deterministic loss and its gradients.

        Returns:
            The estimated smallest and largest eigenvalues.

        Raises:
            UsageError: The gradient is not finite, or the Hessian has no positive eigenvalue.
        """
        parameters = [
            parameter
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        ]
        current_point, sizes = (
            torch.cat([parameter.flatten() for parameter in parameters]),
            [parameter.numel() for parameter in parameters],
        )

        def set_parameters(point: Tensor) -> None:
            for parameter, values in zip(parameters, point.split(sizes), strict=True):
                parameter.copy_(values.view_as(parameter))

        def compute_gradient(point: Tensor) -> Tensor:
            set_parameters(point)
            self.zero_grad()
            with torch.enable_grad():
                closure()
            return torch.cat(
                [
                    (0 * parameter if parameter.grad is None else parameter.grad.to_dense()).flatten()
                    for parameter in parameters
                ]
            )

        try:
            smallest, largest = estimate_extreme_eigenvalues(
                make_hessian_product(current_point, compute_gradient), current_point
            )
        finally:
            set_parameters(current_point)
        self._set_curvature(smallest, largest * _STABILITY_MARGIN)
        return smallest, largest

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step.

        Args:
            closure: Computes the loss and its gradients. Without it, the parameters are treated as the
                midpoints W, and their gradients must already be computed.

        Returns:
            The closure's loss at the midpoint W, or None without a closure.

        Raises:
            UsageError: `lr` and `drag` are unset, and there is no closure or `tune` fails.
        """
        if any(group["lr"] is None for group in self.param_groups):
            if closure is None:
                raise UsageError("tuning lr and drag requires a closure: call step(closure) or tune(closure)")
            self.tune(closure)
        loss = None
        if closure is not None:
            self._update_position(0.5)
            with torch.enable_grad():
                loss = closure()
        for parameter in (tensor for group in self.param_groups for tensor in group["params"]):
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()  # rows with zero gradient also have a velocity
        if "curvature" in (first_group := self.param_groups[0]) and first_group["lr"] > 0:
            self._update_curvature_bound()
            if loss is not None:
                self._restart_if_stalled(float(loss))
        for group in self.param_groups:
            step_size, damping = group["lr"], group["drag"]
            for parameter in group["params"]:
                if parameter.grad is not None:
                    velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))
                    velocity.sub_(
                        parameter.grad.add(velocity, alpha=damping),
                        alpha=step_size / (1 + damping * step_size / 2),
                    )
        self._update_position(1 if closure is None else 0.5)
        return loss

    def reverse(self) -> None:
        """Negate `lr`, so that `step(closure)` undoes the previous steps in reverse order."""
        for group in self.param_groups:
            group["lr"] = group["lr"] and -group["lr"]

    def _set_curvature(self, smallest: float, largest: float) -> None:
        for group in self.param_groups:
            group.update(self.best(smallest, largest), curvature=(smallest, largest))

    def _update_curvature_bound(self) -> None:
        """Increase the largest curvature if the secant bound ‖Δg‖ / ‖ΔW‖ exceeds it."""
        squared_distance = squared_gradient_change = 0.0
        for group in self.param_groups:
            for parameter in (tensor for tensor in group["params"] if tensor.grad is not None):
                state = self.state[parameter]
                squared_distance += float((parameter - state.get("midpoint", parameter)).square().sum())
                squared_gradient_change += float(
                    (parameter.grad - state.get("gradient", parameter.grad)).square().sum()
                )
                state.update(midpoint=parameter.clone(), gradient=parameter.grad.clone())
        smallest, largest = self.param_groups[0]["curvature"]
        if (
            squared_distance
            and (observed_curvature := math.sqrt(squared_gradient_change / squared_distance)) > largest
        ):
            self._set_curvature(smallest, observed_curvature * _CURVATURE_GROWTH_FACTOR)

    def _restart_if_stalled(self, loss: float) -> None:
        """If the loss has stalled, it is oscillating: zero the velocity, halve `lr` and double `drag`."""
        first_group = self.param_groups[0]
        smallest, largest = first_group["curvature"]
        reference_loss, elapsed_steps, restart_count = first_group.get("progress", (loss, 0, 0))
        if elapsed_steps > _STALL_STEP_FACTOR * (1 + math.sqrt(largest / smallest)):
            if loss >= reference_loss and restart_count < _MAX_RESTARTS:
                self._set_curvature(4 * smallest, 4 * largest)
                restart_count += 1
                for state in self.state.values():
                    state.pop("velocity", None)
            reference_loss, elapsed_steps = loss, 0
        first_group["progress"] = reference_loss, elapsed_steps + 1, restart_count

    def _update_position(self, step_fraction: float) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad and "velocity" in self.state[parameter]:
                    parameter.add_(self.state[parameter]["velocity"], alpha=step_fraction * group["lr"])


def make_hessian_product(
    point: Tensor, compute_gradient: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Build a finite-difference Hessian-vector product, H·d ≈ (g(w + ε·d) − g(w)) / ε.

    Types narrower than float64 use the central difference instead. Source: Nocedal and Wright (2006),
    "Numerical Optimization", section 8.1.

    Args:
        point: The parameters w.
        compute_gradient: The gradient function g.

    Returns:
        A function from a unit vector d to H·d.
    """
    epsilon = torch.finfo(point.dtype).eps / _get_product_precision(point) * (1 + float(point.norm()))
    if point.dtype == torch.float64:
        base_gradient = compute_gradient(point)
        return lambda direction: (compute_gradient(point + epsilon * direction) - base_gradient) / epsilon
    return lambda direction: (
        (compute_gradient(point + epsilon * direction) - compute_gradient(point - epsilon * direction))
        / (2 * epsilon)
    )


def _get_product_precision(template: Tensor) -> float:
    """Return the relative error of `make_hessian_product`: eps^(1/2) in float64, otherwise eps^(2/3)."""
    return math.pow(torch.finfo(template.dtype).eps, 1 / 2 if template.dtype == torch.float64 else 2 / 3)


def estimate_extreme_eigenvalues(
    product: Callable[[Tensor], Tensor], template: Tensor
) -> tuple[float, float]:
    """Estimate the extreme eigenvalues of a symmetric operator by Lanczos (1950) iteration.

    Args:
        product: The operator's product with a unit vector.
        template: A tensor with the shape, dtype and device of such a vector.

    Returns:
        The smallest positive eigenvalue and the largest. The largest includes its residual bound. The
        smallest is an overestimate, which only slows the descent.

    Raises:
        UsageError: A product is not finite, or no eigenvalue is positive.
    """
    direction = torch.randn(
        template.shape, generator=torch.Generator().manual_seed(0), dtype=template.dtype
    ).to(template)
    direction, previous = direction / direction.norm(), torch.zeros_like(template)
    noise_floor = 10 * _get_product_precision(template)
    diagonal, off_diagonal, smallest = list[float](), [0.0], list[float]()
    for _ in range(min(_MAX_LANCZOS_STEPS, 3 * template.numel())):  # rounding can require extra steps
        residual = product(direction)
        diagonal.append(float((residual * direction).sum()))
        residual = residual - diagonal[-1] * direction - off_diagonal[-1] * previous
        off_diagonal.append(float(residual.norm()))
        if not math.isfinite(off_diagonal[-1]):
            raise UsageError("the gradient is not finite at the current parameters")
        values, vectors = eigh_tridiagonal(diagonal, off_diagonal[1:-1])
        largest = float(values[-1] + off_diagonal[-1] * abs(vectors[-1, -1]))
        smallest.append(float(min(values[values > noise_floor * abs(largest)], default=largest)))
        has_converged = len(smallest) > 10 and abs(smallest[-4] / smallest[-1] - 1) < _EIGENVALUE_TOLERANCE
        if has_converged or off_diagonal[-1] <= noise_floor * abs(values).max():
            break
        direction, previous = residual / off_diagonal[-1], direction
    if largest <= 0:
        raise UsageError("the Hessian has no positive eigenvalue at the current parameters; pass lr and drag")
    return smallest[-1], largest
