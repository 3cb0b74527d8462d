"""`prim.laplace_fit`, and its result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.arguments import require_function
from prim.graph.tracing import is_array
from prim.graph.types import PyTree
from prim.solvers.laplace.marginal import Posterior
from prim.solvers.laplace.minimum import Box, Curvature, curvature, minimize
from prim.solvers.laplace.objective import NAME, Evaluation, Objective
from prim.solvers.laplace.variances import variances
from prim.sparse.api import jacobian
from prim.sparse.matrices import Structure

_ROUNDS = 6  # of the optimiser. Each but the first starts in the units of the last Hessian.
_CLOSE = 1e-6  # a decrement, at which theta is within 0.001 standard errors of the minimum


def laplace_fit(
    f: Callable[..., Array],
    u0: PyTree,
    theta0: PyTree,
    args: Sequence[PyTree] = (),
    bounds: PyTree = None,
) -> "Fit":
    """Minimise `laplace_marginal(f)` in theta, and find standard errors from its exact Hessian.

    Args:
        args: f's other arguments. New ones of the same shapes compile nothing.
        bounds: `(low, high)`, each a number or a pytree like theta, or as in SciPy a list with a
            pair for each entry of theta. None is no bound.

    >>> import jax, jax.numpy as jnp, prim
    >>> from jax.scipy.stats import norm
    >>> f = lambda u, mean, y: -norm.logpdf(u, mean, 3).sum() - norm.logpdf(y, u, 4).sum()
    >>> with jax.enable_x64():
    ...     fit = prim.laplace_fit(f, jnp.zeros(25), 0.0, (jnp.arange(25.0),))
    >>> print(f"{fit.theta:.3f} ± {fit.theta_errors:.3f}")
    12.000 ± 1.000
    """
    require_function(NAME, f, 0)
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise TypeError(
            f"{NAME}: JAX is in float32, whose rounding would hide the minimum. Call "
            'jax.config.update("jax_enable_x64", True) before you make the data.'
        )
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{NAME}: args is a {type(args).__name__}. Give a tuple, such as (data,).")
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((u0, theta0, args))):
        raise TypeError(
            f"{NAME}: its arguments are traced, but its optimiser runs in Python. Call it outside "
            "jit and vmap, or minimise prim.laplace_marginal(f) there."
        )
    u0, theta0 = jax.tree.map(lambda x: jnp.asarray(x, float), (u0, theta0))
    if not (structure := Structure.of(theta0)).size:
        raise ValueError(
            f"{NAME}: theta0 is empty. With nothing to fit, use prim.laplace_marginal."
        )
    box, objective = _box(bounds, structure), Objective(f, u0, theta0, tuple(args))
    with _progress() as tick:
        evaluate = lambda theta: tick(objective(theta))
        at = evaluate(box.clipped(np.asarray(structure.flat(NAME, "theta0", theta0))))
        size, along = structure.size, objective.second_order()
        units = np.ones(size)
        for rounds_left in range(_ROUNDS)[::-1]:
            at = minimize(evaluate, at, box, units) if at.is_finite else at
            columns = []
            for axis in np.eye(size):
                *moved, posterior = along(at, axis)
                columns.append(list(map(np.asarray, moved)))
                tick(at)
            hessian, mode_slopes = (np.stack(part, 1) for part in zip(*columns))
            found = curvature(evaluate, at, hessian, box)
            step, units = found.covariance @ at.gradient, found.units
            is_level = abs(at.gradient * np.maximum(abs(at.theta), 1))[found.is_flat] < 1e-2
            converged = found.is_minimum and step @ at.gradient < _CLOSE and is_level.all()
            if converged or not at.is_finite or not rounds_left:
                break
            if (
                newton := evaluate(box.clipped(at.theta - step))
            ).is_finite and newton.value < at.value:
                at = newton
    converged = bool(converged and at.is_finite)
    return Fit(
        at, converged, posterior, box.holds(at), found, mode_slopes, structure, objective.latent
    )


def _box(bounds: PyTree, theta: Structure) -> Box:
    is_pair = lambda x: isinstance(x, (tuple, list)) and len(x) == 2
    zeros = theta.shaped(jnp.zeros(theta.size))

    def side(given: PyTree, default: float) -> np.ndarray:
        def filled(bound: object, part: PyTree) -> list[np.ndarray]:
            bound = np.array(default if bound is None else bound, float)
            return [np.broadcast_to(bound, x.shape).ravel() for x in jax.tree.leaves(part)]

        is_leaf = lambda x: x is None or (is_array(zeros) and isinstance(x, (tuple, list)))
        found = np.concatenate(jax.tree.leaves(jax.tree.map(filled, given, zeros, is_leaf=is_leaf)))
        return np.where(np.isnan(found), default, found)

    try:
        if isinstance(bounds, list) and len(bounds) == theta.size and all(map(is_pair, bounds)):
            low, high = np.array(bounds, float).T
            box = Box(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high))
        else:
            low, high = (None, None) if bounds is None else bounds
            box = Box(side(low, -np.inf), side(high, np.inf))
        if not (box.low > box.high).any():
            return box
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"{NAME}: bounds is {bounds!r}, and theta has the shape {theta}. Give (low, high) with "
        "low <= high, each a number or like theta, or a list with a pair for each entry."
    )


@contextmanager
def _progress() -> Iterator[Callable[[Evaluation], Evaluation]]:
    """A function that counts an evaluation, on a bar if tqdm is installed and the fit is long."""
    if not find_spec("tqdm"):
        yield lambda at: at
        return
    from tqdm import tqdm

    with tqdm(desc=NAME, unit=" evaluations", delay=10, leave=False) as bar:

        def tick(at: Evaluation) -> Evaluation:
            bar.set_postfix_str(f"marginal {at.value:.4f}", refresh=False)
            bar.update()
            return at

        yield tick


@dataclass(frozen=True, repr=False)
class Fit:
    """What `prim.laplace_fit` returns. Print it for a table.

    A parameter that is at a bound or is not identified has NaN for its error. So has everything,
    if the fit has not `converged`.

    Attributes:
        converged: whether theta is a minimum, to within 0.001 of a standard error.
        posterior: that of the latent variables at this theta.
    """

    _at: Evaluation
    converged: bool
    posterior: Posterior
    _is_held: np.ndarray
    _curvature: Curvature
    _mode_slopes: np.ndarray
    _theta: Structure
    _latent: Structure

    @property
    def value(self) -> float:
        """The marginal at theta: the negative log likelihood."""
        return self._at.value

    @property
    def theta(self) -> PyTree:
        return _shaped(self._theta, self._at.theta)

    @property
    def theta_errors(self) -> PyTree:
        return _shaped(self._theta, np.sqrt(np.diag(self.covariance)))

    @property
    def covariance(self) -> np.ndarray:
        """That of theta, flattened in the order of `jax.tree.leaves`."""
        is_known = self.converged & ~self._is_held & ~self._is_unidentified
        return np.where(np.outer(is_known, is_known), self._curvature.covariance, np.nan)

    @property
    def at_bound(self) -> list[str]:
        """The names of those parameters."""
        return [name for name, is_so in zip(self._names(), self._is_held) if is_so]

    @property
    def unidentified(self) -> list[str]:
        """The names of the parameters that can move without changing the marginal."""
        return [name for name, is_so in zip(self._names(), self._is_unidentified) if is_so]

    @property
    def mode(self) -> PyTree:
        return _shaped(self._latent, self._at.mode)

    @property
    def mode_errors(self) -> PyTree:
        """With theta's uncertainty in them, as in TMB's `sdreport`."""
        with jax.enable_x64():
            given = self._latent.flat(NAME, "u", self.posterior.factor.inverse_diagonal())
        return _shaped(self._latent, self._errors(np.asarray(given), self._mode_slopes))

    def report(self, g: Callable[[PyTree, PyTree], PyTree]) -> tuple[PyTree, PyTree]:
        """`g(u, theta)` at the fit and its standard errors, by the delta method."""
        require_function("Fit.report", g, 0)
        with jax.enable_x64():
            u, theta, slopes = map(jnp.asarray, (self._at.mode, self._at.theta, self._mode_slopes))
            shaped = lambda u, theta: g(self._latent.shaped(u), self._theta.shaped(theta))
            out = Structure.of(value := shaped(u, theta))
            flat = lambda u, theta: out.flat("Fit.report", "g", shaped(u, theta)).astype(float)
            total = jacobian(lambda t: flat(u + slopes @ t, theta + t))(jnp.zeros_like(theta))
            given = variances(lambda u: flat(u, theta), u, self.posterior.factor, self._latent)
        return value, _shaped(out, self._errors(given, np.asarray(total)))

    @property
    def _is_unidentified(self) -> np.ndarray:
        is_along = self._curvature.follows_a_ridge(np.eye(self._theta.size))
        return self.converged & (self._curvature.is_flat | is_along)

    def _errors(self, given: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """From the variances if theta were known, and the derivatives in theta."""
        found = given + (slopes @ self._curvature.covariance * slopes).sum(1)
        is_fixed = (found == 0) & slopes.any(1)  # it depends only on parameters that have no error
        is_unknown = is_fixed | self._curvature.follows_a_ridge(slopes) | (not self.converged)
        return np.sqrt(np.where(is_unknown, np.nan, found))

    def _names(self) -> list[str]:
        places = jax.tree.unflatten(self._theta.tree, range(len(self._theta.shapes)))
        names = []
        for (path, _), shape in zip(jax.tree.leaves_with_path(places), self._theta.shapes):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            name = name if name[:1].isalpha() else "theta" + jax.tree_util.keystr(path)
            names += [name + (str(list(at)) if at else "") for at in np.ndindex(shape)]
        return names

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT CONVERGED"
        if not self._at.is_finite:
            state += ": at theta0, f has no mode in u that a search from u0 finds, or is NaN"
        names, errors = self._names(), np.sqrt(np.diag(self.covariance))
        notes = np.select(
            [self._is_held, self._is_unidentified], ["at a bound", "not identified"], ""
        )
        width = max(map(len, names))
        lines = [f"Laplace fit, {state}", f"Negative log likelihood {self.value:.4f}"]
        lines += [f"Latent variables {self._latent.size:,}", ""]
        lines += [f"{'':{width}} {'Estimate':>12} {'Std. error':>14}"]
        for name, estimate, error, note in zip(names, self._at.theta, errors, notes):
            lines.append(f"{name:{width}} {estimate:12.5g} {note or format(error, '.3g'):>14}")
        return "\n".join(lines)


def _shaped(structure: Structure, flat: np.ndarray | Array) -> PyTree:
    with jax.enable_x64():
        return structure.shaped(jnp.asarray(flat))
