"""The minimum of the marginal in theta, and which directions the data determine there."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prim.solvers.laplace.objective import Evaluation

Evaluate = Callable[[np.ndarray], Evaluation]

_PROBE = 0.01  # standard errors, over which the marginal should be all but quadratic
_CORRELATED = 1e-3  # an eigenvalue of the scaled Hessian, under which its direction is probed too
_SINGULAR = 1e-12


@dataclass(frozen=True)
class Box:
    low: np.ndarray
    high: np.ndarray

    def clipped(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.low, self.high)

    def holds(self, at: Evaluation) -> np.ndarray:
        """The parameters that are at a bound, and would pass it."""
        is_low, is_high = at.theta <= self.low, at.theta >= self.high
        return (is_low & (at.gradient > 0)) | (is_high & (at.gradient < 0)) | (is_low & is_high)


def minimize(evaluate: Evaluate, start: Evaluation, box: Box, units: np.ndarray) -> Evaluation:
    """By SciPy's L-BFGS-B, in steps from the start that are measured in these units."""
    from scipy import optimize  # slow to import

    best = start

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        theta = np.select(
            [x <= bounds.lb, x >= bounds.ub], [box.low, box.high], start.theta + units * x
        )
        found = evaluate(theta) if x.any() else start
        if not found.is_finite:  # L-BFGS-B would stop at a NaN, and steps back from a rise
            rise = abs(best.gradient @ (theta - best.theta))
            return best.value - start.value + rise, -3 * units * best.gradient
        best = min(best, found, key=lambda at: at.value)
        return found.value - start.value, units * found.gradient

    def stop_if_level(_: np.ndarray) -> None:
        values.append(best.value)
        if values[-3:][0] - best.value < 1e-7:
            raise StopIteration

    bounds = optimize.Bounds((box.low - start.theta) / units, (box.high - start.theta) / units)
    values, options = [np.inf], dict(ftol=0, gtol=0, maxcor=30, maxiter=200 + 10 * len(units))
    options |= dict(maxls=30)
    origin = np.zeros(len(units))
    optimize.minimize(
        objective,
        origin,
        (),
        "L-BFGS-B",
        True,
        bounds=bounds,
        callback=stop_if_level,
        options=options,
    )
    return best


@dataclass(frozen=True)
class Curvature:
    """What the Hessian in theta says of the parameters that no bound holds.

    Attributes:
        covariance: its inverse on the directions that are determined, and 0 on the others.
        is_flat: the parameters that the marginal does not depend on here, each by itself.
        ridges: a column for each other direction that is not determined.
        units: each parameter's standard error if all the others were known, or else 1.
        is_minimum: whether the marginal curves up in every direction that is determined.
    """

    covariance: np.ndarray
    is_flat: np.ndarray
    ridges: np.ndarray
    units: np.ndarray
    is_minimum: bool

    def follows_a_ridge(self, slopes: np.ndarray) -> np.ndarray:
        """For each row of derivatives in theta: whether its terms fail to cancel along one."""
        sizes = (abs(slopes) @ self.units)[:, None]
        return (abs(slopes @ self.ridges) > 1e-3 * sizes).any(1)


def curvature(evaluate: Evaluate, at: Evaluation, hessian: np.ndarray, box: Box) -> Curvature:
    """A small curvature has no units to be judged by. But if it is only rounding, or the tail of a
    variance that tends to 0, its standard error is so long that a sliver of it shows that."""

    def is_quadratic(direction: np.ndarray, sign: float) -> bool:
        steps = (box.clipped(at.theta + s * direction) - at.theta for s in (_PROBE, -_PROBE))
        step = max(steps, key=np.linalg.norm)
        change = (evaluate(at.theta + step).gradient - at.gradient) @ step
        return bool(1 / 3 < change / (step @ hessian @ step) < 3 and sign * change > 0)

    size, diagonal, is_free = len(hessian), np.diag(hessian), ~box.holds(at)
    is_curved = is_free & np.isfinite(diagonal) & (diagonal != 0)
    units = np.where(is_curved, abs(diagonal), 1) ** -0.5
    for k in np.flatnonzero(is_curved):
        is_curved[k] = is_quadratic(units * np.eye(size)[k], diagonal[k])
    units = np.where(is_curved, units, 1)
    axes = np.diag(units)[:, is_curved]
    scaled = axes.T @ np.where(np.outer(is_curved, is_curved), hessian, 0) @ axes
    values, vectors = np.linalg.eigh(np.nan_to_num(scaled + scaled.T) / 2)
    directions = axes @ vectors
    is_sound = np.array(
        [
            abs(value) > _CORRELATED
            or (abs(value) > _SINGULAR and is_quadratic(direction / abs(value) ** 0.5, value))
            for value, direction in zip(values, directions.T)
        ],
        bool,
    )
    covariance = directions[:, is_sound] / values[is_sound] @ directions[:, is_sound].T
    is_minimum = bool((values[is_sound] > 0).all() and np.isfinite(scaled).all())
    return Curvature(covariance, is_free & ~is_curved, directions[:, ~is_sound], units, is_minimum)
