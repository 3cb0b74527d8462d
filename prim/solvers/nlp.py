"""`prim.nlp`: the callbacks that a solver of nonlinear programs asks for, on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpy.typing import ArrayLike

from prim.core.errors import describe
from prim.graph import caching, jaxprs, tracing, walker
from prim.graph.compat import Settings
from prim.graph.constants import Constants
from prim.graph.dataflow import is_inexact
from prim.graph.types import Array, Shape, Value, Values
from prim.graph.values import merge, selected
from prim.sparse.api import Derivative, jacobian
from prim.sparse.indices import take

Function = Callable[..., Any]
Structure = tuple[np.ndarray, np.ndarray]


def _is_key(leaf: Value) -> bool:
    return tracing.is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _may_change(leaf: Value) -> bool:
    """Whether a leaf of args is traced. Integers and booleans are not: they may set a shape."""
    is_number = isinstance(leaf, (float, complex)) or (hasattr(leaf, "dtype") and is_inexact(leaf))
    return is_number or _is_key(leaf)


def _converted(new: Value, first: Value) -> Value:
    """A copy of new with the shape and dtype of first, or None if that would change its value."""
    if _is_key(new) or _is_key(first):
        return new if describe(new) == describe(first) else None
    new, first = np.asarray(new), np.asarray(first)
    if new.shape != first.shape or not (is_inexact(new) or new.dtype.kind in "biu"):
        return None
    with np.errstate(over="ignore"):
        copy = (new if np.iscomplexobj(first) else new.real).astype(first.dtype)
    return copy if new.dtype == first.dtype or np.array_equal(copy, new, equal_nan=True) else None


def _bits(leaf: Value) -> bytes:
    """These tell -0.0 from 0.0, which lie on two sides of a pole or a branch cut."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf).tobytes()


def _real(what: str, value: ArrayLike, shape: Shape) -> np.ndarray:
    if (array := np.asarray(value)).shape != shape or np.iscomplexobj(array):
        wanted = f"a real vector of length {shape[0]}" if shape else "a real number"
        raise ValueError(f"nlp: {what} is {describe(array)}. Give {wanted}.")
    return array.astype(float)


def _entries(f: Function, order: int, args: Values) -> tuple[Structure, Function]:
    """The rows and columns of a Jacobian, or of a Hessian's lower triangle, and their values."""
    matrix, is_lower = Derivative("nlp", f, order, 0, True, False, is_fixed=True), order == 2
    jaxpr = walker.inline(jax.make_jaxpr(lambda *xs: jax.tree.leaves(matrix(*xs)))(*args))
    indices = Constants(jaxpr).value(jaxpr.outvars[1])
    kept = np.flatnonzero(indices[:, 0] >= indices[:, 1] * is_lower)
    data = jaxpr_as_fun(jaxprs.dce(jaxpr, (True, False)))
    return (indices[kept, 0], indices[kept, 1]), lambda *xs: take(data(*xs)[0], kept)


def _compiled(f: Function, args: Values) -> Function:
    return jax.jit(f).lower(*args).compile()


class NonlinearProgram:
    """What `prim.nlp` returns. It has the methods that `cyipopt.Problem` calls.

    Attributes:
        n, m: the numbers of variables and of constraints.
        x0: the first guess.
        args: assign new floats, complex numbers or typed keys of the same shapes, and nothing
            compiles again.
    """

    def __init__(
        self, objective: Function, constraints: Function, x0: np.ndarray, args: Sequence[Any]
    ) -> None:
        self.x0, self.n, self._settings = x0, len(x0), Settings.current()
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(tuple(args))
        self._is_traced = tuple(map(_may_change, leaves))
        self._first = [np.array(x) if isinstance(x, np.ndarray) else x for x in leaves]
        self._args, self._made_for = tuple(args), describe(args)
        point = [x0, *selected(leaves, self._is_traced)]

        def traced(f: Function, what: str, shape: Shape) -> Function:
            """Once, so that every callback sees the same constants."""

            def flat(x: Array, *operands: Array) -> Array:
                out = f(x, *self._tree.unflatten(merge(operands, self._is_traced, leaves)))
                came = f"nlp: {what} returned {describe(out)}."
                if out is None or (y := jnp.asarray(out)).ndim > 1 or (not shape and y.size != 1):
                    remedy = "a vector, with ravel" if shape else "a scalar"
                    raise ValueError(f"{came} Return {remedy}.")
                if jnp.iscomplexobj(y):
                    remedy = "the real and imaginary parts apart" if shape else "its .real or abs"
                    raise ValueError(f"{came} Solvers need real numbers: return {remedy}.")
                return y.astype(float).reshape(shape)

            run = jaxpr_as_fun(caching.owned(walker.inline(jax.make_jaxpr(flat)(*point))))
            return lambda *xs: run(*xs)[0]

        f, g = traced(objective, "objective", ()), traced(constraints, "constraints", (-1,))
        self.m = jax.eval_shape(g, *point).size

        def lagrangian(x: Array, multipliers: Array, factor: Array, *operands: Array) -> Array:
            return factor * f(x, *operands) + jnp.sum(multipliers * g(x, *operands))

        duals = [x0, np.zeros(self.m), np.float64(1), *point[1:]]
        self._slopes, slopes = _entries(g, 1, point)
        self._curvatures, curvatures = _entries(lagrangian, 2, duals)
        self._callbacks = [
            _compiled(lambda *xs: (f(*xs), g(*xs)), point),
            _compiled(lambda *xs: (jacobian(f)(*xs), slopes(*xs)), point),
        ]
        self._hessian = _compiled(curvatures, duals)
        self._results: dict[int, tuple[list[bytes], Values]] = {}

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    @args.setter
    def args(self, args: Sequence[Any]) -> None:
        leaves, tree = jax.tree.flatten(_as_args(args))
        fits = lambda new, first, is_traced: (
            _converted(new, first) is not None if is_traced else np.array_equal(new, first)
        )
        if [tree] != [self._tree] or not all(map(fits, leaves, self._first, self._is_traced)):
            raise ValueError(
                f"nlp: args is {describe(args)}, but the problem was made for {self._made_for}. "
                "Only floats, complex numbers and typed keys may change, and each must fit its "
                "first shape and dtype. Call prim.nlp again, with float64, complex128 or "
                "jax.random.key for whatever will change."
            )
        self._args = tuple(args)

    def _operands(self) -> Values:
        pairs = list(zip(self._tree.flatten_up_to(self._args), self._first))
        return [_converted(*pair) for pair in selected(pairs, self._is_traced)]

    def _at(self, order: int, x: ArrayLike) -> Values:
        """A solver asks for the objective and the constraints at one x, and then their slopes."""
        point = [_real("x", x, (self.n,)), *self._operands()]
        last, bits = self._results.get(order), list(map(_bits, point))
        if last is None or last[0] != bits:
            with self._settings.entered(), jax.disable_jit(False):
                last = self._results[order] = bits, self._callbacks[order](*point)
        return last[1]

    def objective(self, x: ArrayLike) -> float:
        return float(self._at(0, x)[0])

    def constraints(self, x: ArrayLike) -> np.ndarray:
        return np.array(self._at(0, x)[1])

    def gradient(self, x: ArrayLike) -> np.ndarray:
        return np.array(self._at(1, x)[0])

    def jacobian(self, x: ArrayLike) -> np.ndarray:
        """The constraints' slopes, at the entries of `jacobianstructure`."""
        return np.array(self._at(1, x)[1])

    def jacobianstructure(self) -> Structure:
        return self._slopes[0].copy(), self._slopes[1].copy()

    def hessian(self, x: ArrayLike, multipliers: ArrayLike, objective_factor: float) -> np.ndarray:
        """Of `objective_factor * objective + multipliers @ constraints`, at `hessianstructure`."""
        point = _real("x", x, (self.n,)), _real("multipliers", multipliers, (self.m,))
        factor = _real("objective_factor", objective_factor, ())
        with self._settings.entered(), jax.disable_jit(False):
            return np.array(self._hessian(*point, factor, *self._operands()))

    def hessianstructure(self) -> Structure:
        """The lower triangle, with each entry once."""
        return self._curvatures[0].copy(), self._curvatures[1].copy()

    def for_scipy(self, cl: ArrayLike = 0, cu: ArrayLike = 0) -> dict[str, Any]:
        """The arguments of `scipy.optimize.minimize`, for `cl <= constraints <= cu`."""
        from scipy.optimize import NonlinearConstraint
        from scipy.sparse import csr_array

        def symmetric(x: ArrayLike, multipliers: ArrayLike, factor: float) -> csr_array:
            (rows, columns), lower = self._curvatures, self.hessian(x, multipliers, factor)
            half = csr_array(
                (np.where(rows == columns, lower / 2, lower), (rows, columns)), (self.n,) * 2
            )
            return half + half.T

        def constraints(x: ArrayLike) -> np.ndarray:
            values = self.constraints(x)
            breaking = np.where(np.asarray(cu) < np.inf, np.inf, -np.inf)
            return np.where(np.isnan(values), breaking, values)

        slopes = lambda x: csr_array((self.jacobian(x), self._slopes), (self.m, self.n))
        bounded = NonlinearConstraint(constraints, cl, cu, slopes, lambda x, v: symmetric(x, v, 0))
        extended = _Extended(self)
        return {
            "fun": extended.objective,
            "x0": self.x0.copy(),
            "jac": extended.gradient,
            "hess": lambda x: symmetric(x, np.zeros(self.m), 1),
            "constraints": [bounded] * bool(self.m),
        }


class _Extended:
    """The objective, continued outside its domain so that SciPy rejects a step that ends there.

    SciPy never shortens a step for a NaN. With constraints the value must be infinite, or a gain in
    feasibility could pay for it. But L-BFGS-B, which takes none, reports success when it meets an
    infinity. So without them it is a bowl, above every value so far, round the last point inside.
    """

    def __init__(self, problem: NonlinearProgram) -> None:
        self.problem, self.ceiling = problem, np.inf if problem.m else -np.inf
        self.inside: np.ndarray | None = None

    def _overshoot(self, x: ArrayLike) -> np.ndarray | None:
        """The way from the last point inside, if x is outside and there has been one."""
        if (value := self.problem.objective(x)) < np.inf:
            self.inside = np.array(x, float)
            self.ceiling = max(self.ceiling, value + abs(value) + 1)
            return None
        return None if self.inside is None else np.asarray(x) - self.inside

    def objective(self, x: ArrayLike) -> float:
        step = self._overshoot(x)
        return self.problem.objective(x) if step is None else float(self.ceiling + step @ step)

    def gradient(self, x: ArrayLike) -> np.ndarray:
        step = self._overshoot(x)
        return self.problem.gradient(x) if step is None else 2 * step


def _as_args(args: Value) -> tuple[Any, ...]:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"nlp: args is {describe(args)}. Give a tuple, as in args=(value,).")
    return tuple(args)


def nlp(
    objective: Function, constraints: Function | None, x0: ArrayLike, args: Sequence[Any] = ()
) -> NonlinearProgram:
    """A nonlinear program with exact sparse derivatives, for IPOPT or SciPy. It needs float64.

    Args:
        objective: `objective(x, *args)` is a scalar, of a vector x.
        constraints: `constraints(x, *args)` is a vector. None is for no constraints.
        x0: the first guess.
        args: its floats, complex numbers and typed keys may be assigned again, as `problem.args`.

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
        raise ValueError(
            f"nlp: x0 is {describe(x0)}. Give a vector of real numbers, with two for a complex one."
        )
    with jax.disable_jit(False):  # or tracing would unroll the loops, and fail at a while_loop
        return NonlinearProgram(
            objective, constraints or (lambda *_: ()), start.astype(float), _as_args(args)
        )
