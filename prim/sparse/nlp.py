"""`prim.nlp`: the callbacks that a solver of nonlinear programs asks for, on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from prim.core.errors import describe
from prim.graph import caching, jaxprs, tracing, walker
from prim.graph.compat import Settings
from prim.graph.constants import Constants
from prim.graph.dataflow import is_inexact
from prim.graph.types import Array, Value, Values
from prim.graph.values import merge, selected
from prim.sparse.indices import take
from prim.sparse.operators import hessian, jacobian

Function = Callable[..., Any]
Structure = tuple[np.ndarray, np.ndarray]


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, float) or (tracing.is_array(leaf) and is_inexact(leaf))


def _entries(matrix: Function, args: Values, is_lower: bool) -> tuple[Structure, Function]:
    """A sparse matrix's rows and columns, and the function that gives its values there."""
    jaxpr = walker.inline(jax.make_jaxpr(lambda *xs: jax.tree.leaves(matrix(*xs)))(*args))
    if (indices := Constants(jaxpr).value(jaxpr.outvars[1])) is None:
        raise ValueError(
            "nlp: an index is computed from x or from the floats in args, so the pattern would "
            "move. Choose among fixed entries with jnp.where, or pass indices as integers."
        )
    kept = np.flatnonzero(indices[:, 0] >= indices[:, 1] * is_lower)
    data = jaxpr_as_fun(jaxprs.dce(jaxpr, (True, False)))
    return (indices[kept, 0], indices[kept, 1]), lambda *xs: take(data(*xs)[0], kept)


class NonlinearProgram:
    """What `prim.nlp` returns. It has the methods that `cyipopt.Problem` calls.

    Attributes:
        n, m: the numbers of variables and of constraints.
        x0: the first guess.
        args: assign new floats of the same shapes, and nothing compiles again.
    """

    def __init__(
        self, objective: Function, constraints: Function, x0: np.ndarray, args: Sequence[Any]
    ) -> None:
        self.x0, self.n, self._settings = x0, len(x0), Settings.current()
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(tuple(args))
        self._is_traced = tuple(map(_is_float, leaves))
        self._first = [np.array(x) if isinstance(x, np.ndarray) else x for x in leaves]
        self._args, self._made_for = tuple(args), describe(args)
        point = [x0, *self._floats()]

        def traced(f: Function, what: str, shape: tuple[int, ...]) -> Function:
            """Once, so that every callback sees the same constants."""

            def flat(x: Array, *floats: Array) -> Array:
                out = f(x, *jax.tree.unflatten(self._tree, merge(floats, self._is_traced, leaves)))
                if (y := jnp.asarray(out, float)).ndim > 1 or (not shape and y.size != 1):
                    remedy = "a vector, with ravel" if shape else "a scalar"
                    raise ValueError(f"nlp: {what} returned {describe(out)}. Return {remedy}.")
                return y.reshape(shape)

            run = jaxpr_as_fun(caching.owned(walker.inline(jax.make_jaxpr(flat)(*point))))
            return lambda *xs: run(*xs)[0]

        f, g = traced(objective, "objective", ()), traced(constraints, "constraints", (-1,))
        self.m = jax.eval_shape(g, *point).size

        def lagrangian(x: Array, multipliers: Array, factor: Array, *floats: Array) -> Array:
            return factor * f(x, *floats) + jnp.sum(multipliers * g(x, *floats))

        duals = [x0, np.zeros(self.m), np.float64(1), *point[1:]]
        self._slopes, slopes = _entries(jacobian(g, sparse=True), point, False)
        self._curvatures, curvatures = _entries(hessian(lagrangian, sparse=True), duals, True)
        compiled = lambda run, args: jax.jit(run).lower(*args).compile()
        self._callbacks = [
            compiled(lambda *xs: (f(*xs), g(*xs)), point),
            compiled(lambda *xs: (jacobian(f)(*xs), slopes(*xs)), point),
        ]
        self._hessian = compiled(curvatures, duals)
        self._results: dict[int, tuple[Values, Values]] = {}

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    @args.setter
    def args(self, args: Sequence[Any]) -> None:
        leaves, tree = jax.tree.flatten(_as_args(args))
        fits = lambda new, old, is_traced: (
            np.shape(new) == np.shape(old) if is_traced else np.array_equal(new, old)
        )
        if [tree] != [self._tree] or not all(map(fits, leaves, self._first, self._is_traced)):
            raise ValueError(
                f"nlp: args is {describe(args)}, but the problem was made for {self._made_for}. "
                "Only floats may change, and not their shapes. Call prim.nlp again, with floats "
                "for whatever will change."
            )
        self._args = tuple(args)

    def _floats(self) -> Values:
        leaves = self._tree.flatten_up_to(self._args)
        return [np.array(x, float) for x in selected(leaves, self._is_traced)]

    def _vector(self, what: str, x: Any, size: int) -> np.ndarray:
        if (vector := np.array(x, float)).shape != (size,):
            raise ValueError(f"nlp: {what} is {describe(x)}. Give a vector of length {size}.")
        return vector

    def _at(self, order: int, x: Any) -> Values:
        """A solver asks for the objective and the constraints at one x, and then their slopes."""
        point = [self._vector("x", x, self.n), *self._floats()]
        last = self._results.get(order)
        if last is None or not all(map(np.array_equal, point, last[0])):
            with self._settings.entered():
                last = self._results[order] = point, self._callbacks[order](*point)
        return last[1]

    def objective(self, x: Any) -> float:
        return float(self._at(0, x)[0])

    def constraints(self, x: Any) -> np.ndarray:
        return np.array(self._at(0, x)[1])

    def gradient(self, x: Any) -> np.ndarray:
        return np.array(self._at(1, x)[0])

    def jacobian(self, x: Any) -> np.ndarray:
        """The constraints' slopes, at the entries of `jacobianstructure`."""
        return np.array(self._at(1, x)[1])

    def jacobianstructure(self) -> Structure:
        return self._slopes[0].copy(), self._slopes[1].copy()

    def hessian(self, x: Any, multipliers: Any, objective_factor: float) -> np.ndarray:
        """Of `objective_factor * objective + multipliers @ constraints`, at `hessianstructure`."""
        duals = self._vector("multipliers", multipliers, self.m), np.float64(objective_factor)
        with self._settings.entered():
            return np.array(self._hessian(self._vector("x", x, self.n), *duals, *self._floats()))

    def hessianstructure(self) -> Structure:
        """The lower triangle, with each entry once."""
        return self._curvatures[0].copy(), self._curvatures[1].copy()

    def for_scipy(self, cl: Any = 0, cu: Any = 0) -> dict[str, Any]:
        """The arguments of `scipy.optimize.minimize`, for `cl <= constraints <= cu`."""
        from scipy.optimize import NonlinearConstraint
        from scipy.sparse import csr_array

        def symmetric(x: Any, multipliers: Any, factor: float) -> Any:
            (rows, columns), lower = self._curvatures, self.hessian(x, multipliers, factor)
            half = csr_array(
                (np.where(rows == columns, lower / 2, lower), (rows, columns)), (self.n,) * 2
            )
            return half + half.T

        slopes = lambda x: csr_array((self.jacobian(x), self._slopes), (self.m, self.n))
        bounded = NonlinearConstraint(
            self.constraints, cl, cu, slopes, lambda x, v: symmetric(x, v, 0)
        )
        return {
            "fun": self.objective,
            "x0": self.x0.copy(),
            "jac": self.gradient,
            "hess": lambda x: symmetric(x, np.zeros(self.m), 1),
            "constraints": [bounded] * bool(self.m),
        }


def _as_args(args: Value) -> tuple[Any, ...]:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"nlp: args is {describe(args)}. Give a tuple, as in args=(value,).")
    return tuple(args)


def nlp(
    objective: Function, constraints: Function | None, x0: Any, args: Sequence[Any] = ()
) -> NonlinearProgram:
    """A nonlinear program with exact sparse derivatives, for IPOPT or SciPy. It needs float64.

    Args:
        objective: `objective(x, *args)` is a scalar, of a vector x.
        constraints: `constraints(x, *args)` is a vector. None is for no constraints.
        x0: the first guess.
        args: its floats may be assigned again later, as `problem.args`.

    >>> import jax, prim
    >>> with jax.enable_x64():
    ...     problem = prim.nlp(lambda x: x @ x, lambda x: x[1:] * x[:-1], [1, 2, 3])
    >>> print(problem.objective([1, 2, 3]), *problem.hessianstructure()[0].shape)
    14.0 5
    """
    for what, f in ("objective", objective), ("constraints", constraints or nlp):
        if not callable(f):
            raise TypeError(f"nlp: {what} must be a function, but is {describe(f)}.")
    if not Settings.current().x64:
        raise ValueError(
            "nlp: JAX is in float32, and solvers need float64 to converge. Call "
            'jax.config.update("jax_enable_x64", True) at the start of your program.'
        )
    start = np.array(x0)
    if start.ndim != 1 or not start.size or start.dtype.kind not in "iuf":
        raise ValueError(f"nlp: x0 is {describe(x0)}. Give a vector of real numbers.")
    return NonlinearProgram(
        objective, constraints or (lambda *_: ()), start.astype(float), _as_args(args)
    )
