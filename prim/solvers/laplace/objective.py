"""The marginal as an optimiser sees it: compiled functions of a flat theta, on NumPy arrays."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.arguments import Point
from prim.graph import autodiff, caching, walker
from prim.graph.dataflow import is_inexact
from prim.graph.tracing import is_array
from prim.graph.types import Jaxpr, PyTree
from prim.graph.values import merge, selected
from prim.solvers.laplace.joint import Joint, require_density
from prim.solvers.laplace.marginal import Posterior, approximation
from prim.sparse.matrices import Structure

NAME = "laplace_fit"
_DENSE = 64  # latent variables, up to which a full Hessian costs nothing


class Evaluation(NamedTuple):
    theta: np.ndarray
    value: float
    gradient: np.ndarray
    mode: Array

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


class _FillsIn(Exception):
    """Traced indices have hidden the Hessian's pattern."""


class Objective:
    """Each search starts from the last mode that was found.

    The integers among `args` are traced, so that new data compile nothing. They are constants if f
    needs their values, or if the Hessian is only sparse when they are known.
    """

    def __init__(
        self, f: Callable[..., Array], u0: PyTree, theta0: PyTree, args: tuple[PyTree, ...]
    ) -> None:
        self.latent, self.structure = Structure.of(u0), Structure.of(theta0)
        self._start = self.latent.flat(NAME, "u0", u0)
        self._theta0 = self.structure.flat(NAME, "theta0", theta0)
        self._joints: list[Joint] = []
        leaves = jax.tree.leaves(args)
        if any(is_integer := [is_array(x) and not is_inexact(x) and x.ndim > 0 for x in leaves]):
            with suppress(_FillsIn, MemoryError, jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                self._trace(f, args, is_integer)
                return
        self._trace(f, args, [False] * len(leaves))

    def _trace(self, f: Callable[..., Array], args: tuple[PyTree, ...], traced: list[bool]) -> None:
        def whole(integers: list[Array], theta: Array, u: PyTree, *args: PyTree) -> Array:
            leaves, tree = jax.tree.flatten(args)
            args = jax.tree.unflatten(tree, merge(integers, traced, leaves))
            return f(u, self.structure.shaped(theta), *args)

        given = (
            selected(jax.tree.leaves(args), traced),
            self._theta0,
            self.latent.shaped(self._start),
        )
        self._point = point = Point(NAME, whole, (0, 1, 2), False, (*given, *args), {})
        require_density(NAME, point, self.latent)
        if point.outs[0].dtype != np.float64:
            raise TypeError(
                f"{NAME}: f returned {point.outs[0].dtype}, whose rounding would hide the minimum. "
                "Compute it in float64."
            )
        self._has_integers, self._joints = any(traced), []
        self._data = list(map(jnp.asarray, point.operands[: -1 - len(self.latent.shapes)]))
        self._evaluate = self._compiled("gradient", _value_and_gradient)

    def _compiled(
        self, key: str, compute: Callable[..., PyTree], *more: Array
    ) -> Callable[..., PyTree]:
        """`compute(marginal of theta, theta, *more)`, as a function of a start, theta and those."""

        def staged(jaxpr: Jaxpr, xs: list[Array]) -> PyTree:
            *data, start, theta = xs[: len(xs) - len(more)]
            joint = self._joints[0] if self._joints else Joint(NAME, jaxpr, self.latent)
            self._joints[:] = [joint]
            if self._has_integers and self.latent.size > _DENSE and joint.is_full:
                raise _FillsIn
            marginal = lambda theta: approximation(joint, start, [*data, theta])
            return compute(marginal, theta, *xs[len(xs) - len(more) :])

        args = [*self._data, self._start, self._theta0, *more]
        run = caching.prepared((NAME, key, self.latent), staged, self._point.jaxpr, args)
        return partial(run, *self._data)

    def __call__(self, theta: np.ndarray) -> Evaluation:
        (value, mode), gradient = self._evaluate(self._start, theta := np.array(theta, float))
        found = Evaluation(theta, float(value), np.array(gradient), mode)
        self._start = mode if found.is_finite else self._start
        return found

    def second_order(self) -> Callable[[Evaluation, np.ndarray], tuple[Array, Array, Posterior]]:
        """Along a direction: the derivatives of the gradient and of the mode. And the posterior."""
        is_forward = all(map(autodiff.has_forward_mode, walker.equations(self._point.jaxpr)))
        run = self._compiled("second", _forward if is_forward else _reverse, self._theta0)
        return lambda at, direction: run(at.mode, at.theta, direction)


Marginal = Callable[[Array], tuple[Array, Posterior]]


def _flat_mode(posterior: Posterior) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(posterior.mode)])


def _value_and_gradient(marginal: Marginal, theta: Array) -> tuple[tuple[Array, Array], Array]:
    (value, posterior), gradient = jax.value_and_grad(marginal, has_aux=True)(theta)
    return (value, _flat_mode(posterior)), gradient


def _slopes(marginal: Marginal, theta: Array) -> tuple[tuple[Array, Array], Posterior]:
    gradient, posterior = jax.grad(marginal, has_aux=True)(theta)
    return (gradient, _flat_mode(posterior)), posterior


def _forward(marginal: Marginal, theta: Array, direction: Array) -> tuple[Array, Array, Posterior]:
    _, moved, posterior = jax.jvp(partial(_slopes, marginal), [theta], [direction], has_aux=True)
    return *moved, posterior


def _reverse(marginal: Marginal, theta: Array, direction: Array) -> tuple[Array, Array, Posterior]:
    """For an f with a `custom_vjp`, such as `odeint`. The Hessian is its own transpose."""
    _, pullback, posterior = jax.vjp(jax.grad(marginal, has_aux=True), theta, has_aux=True)
    moved = jax.jvp(lambda theta: _flat_mode(marginal(theta)[1]), [theta], [direction])[1]
    return pullback(direction)[0], moved, posterior
