"""`prim.laplace_marginal`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core import dispatch
from prim.core.arguments import Point, require_function
from prim.core.definition import Definition
from prim.factorization.factor import Factor, factorize
from prim.graph.caching import run_compiled
from prim.graph.compat import Settings
from prim.graph.dataflow import is_inexact
from prim.graph.types import Jaxpr, PyTree
from prim.rewriting.straight_through import straight_through
from prim.solvers.laplace.joint import Joint, as_floats, require_density
from prim.solvers.laplace.search import search
from prim.sparse.matrices import Structure

Function = Callable[..., PyTree]


class Posterior(NamedTuple):
    """The Gaussian that stands for the latent variables, given theta and the data.

    Attributes:
        mode: its mean, which has u's structure. It is NaN if the search has not `converged`.
        factor: that of its precision, which is the Hessian of f at the mode.
        steps: those that the search took.
    """

    mode: PyTree
    converged: Array
    factor: Factor
    steps: Array


def laplace_marginal(f: Function, return_posterior: bool = False) -> Function:
    """`(u0, theta, *args) -> -log ∫ exp(-f(u, theta, *args)) du`, by Laplace's approximation.

    f is the negative log joint density of the data and of the latent variables u, a pytree. `u0`
    only starts the search for the mode. The result is NaN where there is none, and has derivatives
    of any order. With `return_posterior` it is `(value, Posterior)`.

    >>> import jax, jax.numpy as jnp, prim
    >>> from jax.scipy.stats import norm
    >>> f = lambda u, scale, y: -norm.logpdf(u, 0, scale).sum() - norm.logpdf(y, u, 4.0).sum()
    >>> value = prim.laplace_marginal(f)(jnp.zeros(2), 3.0, jnp.ones(2))
    >>> print(f"{value:.4f} {-2 * norm.logpdf(1, 0, 5):.4f}")
    5.0968 5.0968
    """
    name = "laplace_marginal"
    require_function(name, f, 0)

    def marginal(u0: PyTree, theta: PyTree, *args: PyTree) -> PyTree:
        latent = Structure.of(u0 := as_floats(u0))
        point = Point(name, f, 0, False, (u0, theta, *args), {})
        require_density(name, point, latent)

        def compute(jaxpr: Jaxpr, xs: list[Array]) -> PyTree:
            joint, count = Joint(name, jaxpr, latent), len(latent.shapes)
            found = approximation(joint, joint.flat(xs[-count:]), xs[:-count])
            return found if return_posterior else found[0]

        return run_compiled(
            (name, latent, bool(return_posterior)), compute, point.jaxpr, point.operands
        )

    marginal.__name__ = marginal.__qualname__ = f"{name}_of_{getattr(f, '__name__', 'f')}"
    return marginal


def approximation(joint: Joint, start: Array, parameters: list[Array]) -> tuple[Array, Posterior]:
    """f + ½ log det H - (n / 2) log 2π at the mode."""
    with Settings.current().lenient().entered():
        found = search(joint, *lax.stop_gradient((start, parameters)))
        u = _mode(joint, found.at.u, parameters, found.curvature)
        factor = _factor(joint, u, parameters, found.curvature)
        nan = jnp.where(found.converged, 1, np.nan)
        value = joint.value(u, parameters) + (factor.logdet() - len(u) * math.log(2 * math.pi)) / 2
        mode = joint.shaped(u * nan)
        return value * nan, Posterior(
            mode, found.converged, factor._failed_unless(found.converged), found.steps
        )


def _factor(joint: Joint, u: Array, parameters: list[Array], curvature: list[Array]) -> Factor:
    """Of the Hessian. It has the search's own numbers, and so its factorisation."""
    own = iter(curvature)
    given = lambda x: straight_through(jnp.asarray(x), next(own)) if is_inexact(x) else x
    return factorize(jax.tree.map(given, joint.hessian(u, parameters)), positive_definite=True)


def _mode(joint: Joint, u: Array, parameters: list[Array], curvature: list[Array]) -> Array:
    """u, with the derivatives that keep f's gradient 0 there."""

    def mode(u: Array, parameters: list[Array], curvature: list[Array]) -> Array:
        return u

    def mode_grad(
        parameters: list[Array], curvature: list[Array], out: Array, out_grad: Array
    ) -> list[Array | None]:
        adjoint = _factor(joint, out, parameters, curvature).solve(joint.latent.shaped(out_grad))
        _, pullback = jax.vjp(lambda parameters: jax.grad(joint.value)(out, parameters), parameters)
        (found,) = pullback(-joint.flat(jax.tree.leaves(adjoint)))
        return [x if is_inexact(x) else None for x in found]

    op = Definition(mode, "parameters", (), "mode", None, is_ours=False)
    op.add_rule("grad", mode_grad)
    return dispatch.run_once(op, u, parameters, curvature)
