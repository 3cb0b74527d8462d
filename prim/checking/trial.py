"""A function at one point, with the random directions that every comparison uses."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.checking import derivatives
from prim.checking.comparison import Fields, Tolerance, compare, largest
from prim.checking.precision import canonical, coarsest_step, widened
from prim.checking.report import Row
from prim.checking.subject import NEEDS_VALUES, Flat, Subject
from prim.core.errors import RuleError
from prim.graph.types import Values

_SMALL = 10_000  # with fewer entries than this, compiling takes longer than running


class Trial:
    """The derivatives are taken in float64 if f allows it, so the tolerance can be tight.

    Attributes:
        point: f's inputs, then a random cotangent for each output. `names` has their names.
        direction: a random array like each of the point's.
        eps: the machine epsilon of the least precise float that f computes.
        magnitude: the largest entry of any derivative so far, which sets the absolute tolerance.
    """

    def __init__(self, f: Subject, order: int, rtol: float | None, seed: int, widen: bool) -> None:
        self.f, self.order, self.rtol, self.count = f, order, rtol, len(f.inputs)
        self.rng = np.random.default_rng(seed)
        self.inputs = [widened(x) if widen else canonical(x) for x in f.inputs]
        try:
            outs, self.eps = jax.eval_shape(f, self.inputs), coarsest_step(f, self.inputs)
            self.traceable = True
        except NEEDS_VALUES:
            outs, self.traceable = f(list(map(jnp.asarray, self.inputs))), False
            self.eps = max(float(jnp.finfo(x.dtype).eps) for x in [*outs, *self.inputs])
        self.point = [*self.inputs, *map(self._random, outs)]
        self.direction = [self._random(x) for x in self.point]
        self.out_names = ["out"] if len(outs) == 1 else [f"out[{i}]" for i in range(len(outs))]
        self.names = [*f.names, *(name.replace("out", "out_grad") for name in self.out_names)]
        self.magnitude = 0.0
        self.reverse = self.reverse_of(f)

    def _random(self, like: Any) -> np.ndarray:
        """Entries far from 0, so that a projection hides none of a derivative's."""
        draw = lambda: self.rng.uniform(0.5, 1, like.shape) * self.rng.choice([-1, 1], like.shape)
        values = draw() + 1j * draw() if jnp.iscomplexobj(like) else draw()
        return np.asarray(values).astype(like.dtype)

    def compile(self, f: Callable[..., Any]) -> Callable[..., Any]:
        if not self.traceable:
            return lambda *args: f(*jax.tree.map(jnp.asarray, args))
        quick = sum(x.size for x in self.point) < _SMALL and jax.default_backend() == "cpu"
        return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0} if quick else None)

    def reverse_of(self, f: Flat, order: int | None = None) -> Callable[..., list[Values]]:
        """(point, direction) -> the gradients of each order, for an f like the one under check."""
        return self.compile(derivatives.reverse(f, self.count, order or self.order))

    @cached_property
    def gradients(self) -> list[Values]:
        gradients = self.reverse(self.point, self.direction)
        self.magnitude = largest(gradients)
        return gradients

    def names_at(self, order: int) -> list[str]:
        """What reverse mode's results are compared in. At order 1 the cotangents' are just f."""
        return self.f.names if order == 1 else self.names

    def compare(self, names: Sequence[str], got: Any, expected: Any, bounds: Any = None) -> Fields:
        rtol = self.rtol if self.rtol is not None else max(1e-6, min(2e3 * self.eps, 0.1))
        tolerance = Tolerance(rtol, min(100 * self.eps, 0.01) * self.magnitude)
        if self.eps > np.finfo(float).eps:
            tolerance = replace(tolerance, usable=1e-2, magnified=100)
        return compare(names, got, expected, tolerance, bounds)

    def row(self, mode: str, order: int, reference: str, **fields: Any) -> Row:
        return Row(self.f.name, mode, order, reference, **fields)

    def guarded(
        self,
        mode: str,
        order: int,
        rows: Callable[[], Iterable[Row]],
        plain: Callable[[], Any] | None = None,
    ) -> list[Row]:
        """The rows, or one that shows the error. It is no fault to lack what plain JAX lacks."""
        try:
            return list(rows())
        except Exception as error:
            excused = not isinstance(error, RuleError) and plain and attempt(plain)[1]
            status = "unavailable" if excused else "failed"
            return [self.row(mode, order, "", status=status, note=summary(error))]


def attempt(f: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return jax.block_until_ready(f()), None
    except Exception as error:
        return None, error


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
