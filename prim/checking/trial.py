"""Every comparison of one function at one point."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.checking import derivatives
from prim.checking.comparison import Tolerance, compare, largest
from prim.checking.differences import central
from prim.checking.report import Row
from prim.checking.subject import Flat, Subject, coarsest_step, without_rules
from prim.core.errors import RuleError
from prim.core.jaxprs import Mask

JAX, DIFFERENCES, CHECKED = "jax.grad", "finite differences", "rev"
_EPS = float(np.finfo(float).eps)
_COARSEST = float(np.finfo(np.float32).eps)  # in half precision, differences tell nothing
_SMALL = 10_000  # with fewer entries than this, compiling takes longer than running


class Trial:
    """The derivatives are taken in float64 if f allows it, so the tolerance can be tight.

    Both modes are compared with the two references. Every other way of taking a derivative is
    compared with reverse mode.
    """

    def __init__(self, f: Subject, order: int, rtol: float | None, seed: int, widen: bool) -> None:
        self.f, self.order, self.rtol, self.count = f, order, rtol, len(f.inputs)
        self._rng = np.random.default_rng(seed)
        self.inputs = [widened(x) if widen else _canonical(x) for x in f.inputs]
        try:
            outs, self.eps = jax.eval_shape(f, self.inputs), coarsest_step(f, self.inputs)
            self.traceable = True
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it branches on its inputs
            outs, self.traceable = f(list(map(jnp.asarray, self.inputs))), False
            self.eps = max(float(jnp.finfo(x.dtype).eps) for x in [*outs, *self.inputs])
        self.point = [*self.inputs, *map(self._random, outs)]
        self.direction = [self._random(x) for x in self.point]
        self.out_names = ["out"] if len(outs) == 1 else [f"out[{i}]" for i in range(len(outs))]
        self.names = [*f.names, *(name.replace("out", "out_grad") for name in self.out_names)]
        self.magnitude = 0.0
        self._reverse = self._compile(derivatives.reverse(f, self.count, order))

    def _random(self, like: Any) -> np.ndarray:
        """Entries far from 0, so that a projection hides none of a derivative's."""
        draw = lambda: self._rng.uniform(0.5, 1, like.shape) * self._rng.choice([-1, 1], like.shape)
        values = draw() + 1j * draw() if jnp.iscomplexobj(like) else draw()
        return np.asarray(values).astype(like.dtype)

    def _compile(self, f: Callable[..., Any]) -> Callable[..., Any]:
        if not self.traceable:
            return lambda *args: f(*jax.tree.map(jnp.asarray, args))
        quick = sum(x.size for x in self.point) < _SMALL and jax.default_backend() == "cpu"
        return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0} if quick else None)

    def _row(self, mode: str, order: int, reference: str, **fields: Any) -> Row:
        return Row(self.f.name, mode, order, reference, **fields)

    def _compare(self, names: Sequence[str], got: Any, expected: Any, bounds: Any = None) -> Any:
        rtol = self.rtol if self.rtol is not None else max(1e-6, min(2e3 * self.eps, 0.1))
        tolerance = Tolerance(rtol, min(100 * self.eps, 0.01) * self.magnitude)
        if self.eps > _EPS:
            tolerance = replace(tolerance, usable=1e-2, magnified=100)
        return compare(names, got, expected, tolerance, bounds)

    def _guarded(self, mode: str, order: int, rows: Callable[[], Any], plain: Any = None) -> Any:
        """The rows, or one that shows the error. It is no fault to lack what plain JAX lacks."""
        try:
            return list(rows())
        except Exception as error:
            excused = not isinstance(error, RuleError) and plain and _attempt(plain)[1]
            status = "unavailable" if excused else "failed"
            return [self._row(mode, order, "", status=status, note=_summary(error))]

    @cached_property
    def gradients(self) -> list[Any]:
        gradients = self._reverse(self.point, self.direction)
        self.magnitude = largest(gradients)
        return gradients

    def _names(self, order: int) -> list[str]:
        return self.f.names if order == 1 else self.names

    def _against_jax(self, mode: str, got: Any, reference: Callable[[], Any]) -> Iterator[Row]:
        expected, error = _attempt(reference)
        for k in range(1, self.order + 1):
            if error:
                yield self._row(mode, k, JAX, status="unavailable", note=_summary(error))
            else:
                names = self._names(k) if mode == "rev" else self.out_names
                yield self._row(mode, k, JAX, **self._compare(names, got[k - 1], expected[k - 1]))

    def _no_differences(self, mode: str) -> list[Row]:
        note = "the function computes in half precision"
        row = lambda k: self._row(mode, k, DIFFERENCES, status="unavailable", note=note)
        return [row(k) for k in range(1, self.order + 1)]

    def reverse_rows(self) -> list[Row]:
        def rows() -> Iterator[Row]:
            plain = self._compile(
                derivatives.reverse(without_rules(self.f), self.count, self.order)
            )
            yield from self._against_jax(
                "rev", self.gradients, lambda: plain(self.point, self.direction)
            )
            yield from (
                self._no_differences("rev") if self.eps > _COARSEST else self._reverse_differences()
            )
            yield self._linearity()

        return self._guarded("rev", self._first_order_that_raises(), rows)

    def _first_order_that_raises(self) -> int:
        if not _attempt(lambda: self.gradients)[1]:
            return 1
        run = lambda k: self._compile(derivatives.reverse(self.f, self.count, k))
        raises = lambda k: _attempt(lambda: run(k)(self.point, self.direction))[1]
        return next((k for k in range(1, self.order) if raises(k)), self.order)

    def _reverse_differences(self) -> Iterator[Row]:
        """Order k is the slope of order k - 1 along the direction, as Hessians are symmetric."""
        yield self._row("rev", 1, DIFFERENCES, **self._gradient_by_differences())
        if self.order > 1:
            lower = lambda point: jax.tree.leaves(self._reverse(point, self.direction)[:-1])
            expected, bounds = central(lower, self.point, self.direction, self.eps)
            size = len(self.point)
            for k in range(2, self.order + 1):
                part = slice((k - 2) * size, (k - 1) * size)
                fields = self._compare(
                    self.names, self.gradients[k - 1], expected[part], bounds[part]
                )
                yield self._row("rev", k, DIFFERENCES, **fields)

    def _gradient_by_differences(self) -> dict[str, Any]:
        """One projection for each input. Where one is off, halving it finds an entry to show."""
        scalar = self._compile(derivatives.projected(self.f, self.count))

        def along(i: int, v: np.ndarray) -> dict[str, Any]:
            moved = lambda xs: [scalar([*self.point[:i], xs[0], *self.point[i + 1 :]])]
            expected, bounds = central(moved, [self.point[i]], [v], self.eps)
            got = np.sum(np.asarray(self.gradients[0][i]) * v).real
            return self._compare([self.names[i]], [got], expected, bounds)

        def over(i: int, entries: np.ndarray, weights: Any) -> dict[str, Any]:
            v = np.zeros_like(self.point[i])
            v.flat[entries] = weights.flat[entries]
            return along(i, v)

        results = [along(i, self.direction[i]) for i in range(self.count)]
        for i, result in enumerate(results):
            if result["status"] == "failed":
                entries = np.arange(self.point[i].size)
                while len(entries) > 1:
                    first, second = np.array_split(entries, 2)
                    failed = over(i, first, self.direction[i])["status"] == "failed"
                    entries = first if failed else second
                mismatch = over(i, entries, np.ones_like(self.point[i])).get("mismatch")
                entry = tuple(map(int, np.unravel_index(entries[0], self.point[i].shape)))
                return result | ({"mismatch": replace(mismatch, entry=entry)} if mismatch else {})
        return max(results, key=lambda result: result.get("error", np.inf))

    def _linearity(self) -> Row:
        """Forward mode and every higher order rely on it."""
        factor = -128
        point = [*self.inputs, *(factor * w for w in self.point[self.count :])]
        got = [np.asarray(g) / factor for g in self._reverse(point, self.direction)[0]]
        fields = self._compare(self.f.names, got, self.gradients[0])
        if fields["status"] == "failed":
            fields["note"] = "the rule is not linear in out_grad"
        return self._row("linearity", 1, CHECKED, **fields)

    def forward_rows(self) -> list[Row]:
        ours = self._compile(derivatives.forward(self.f, self.order))
        plain = self._compile(derivatives.forward(without_rules(self.f), self.order))
        direction = self.direction[: self.count]

        def rows(direction: Sequence[Any]) -> Iterator[Row]:
            got = ours(self.inputs, direction)
            self.magnitude = max(self.magnitude, largest(got))
            yield from self._against_jax("fwd", got[1:], lambda: plain(self.inputs, direction)[1:])
            if self.eps > _COARSEST:
                yield from self._no_differences("fwd")
                return
            lower = lambda xs: jax.tree.leaves(ours(xs, direction)[:-1])
            expected, bounds = central(lower, self.inputs, direction, self.eps)
            size = len(self.out_names)
            for k in range(1, self.order + 1):
                part = slice((k - 1) * size, k * size)
                fields = self._compare(self.out_names, got[k], expected[part], bounds[part])
                yield self._row("fwd", k, DIFFERENCES, **fields)

        def named(i: int, row: Row) -> Row:
            """Forward mode shows an output's entry. One input at a time finds whose it is."""
            if row.mismatch is None:
                return row
            for j, name in enumerate(self.f.names):
                alone = list(rows([v * (j == place) for place, v in enumerate(direction)]))[i]
                if alone.mismatch:
                    row, inputs = alone, name
                    break
            else:
                inputs = " with ".join(self.f.names)
            assert row.mismatch
            note = f"the entry is of {row.mismatch.input}"
            return replace(row, mismatch=replace(row.mismatch, input=inputs), note=note)

        all_rows = lambda: [named(i, row) for i, row in enumerate(list(rows(direction)))]
        return self._guarded("fwd", 1, all_rows, lambda: plain(self.inputs, direction))

    def hessian_rows(self) -> list[Row]:
        run = lambda f: self._compile(derivatives.forward_over_reverse(f, self.count))
        return self._variant("fwd of rev", lambda f: [None, run(f)(self.point, self.direction)])

    def _variant(self, mode: str, take: Callable[[Flat], Sequence[Any]]) -> list[Row]:
        def rows() -> Iterator[Row]:
            for k, got in enumerate(take(self.f), 1):
                if got is not None:
                    fields = self._compare(self._names(k), got, self.gradients[k - 1])
                    yield self._row(mode, k, CHECKED, **fields)

        order = 1 if mode == "no jit" else self.order
        return self._guarded(mode, order, rows, lambda: take(without_rules(self.f)))

    def transformed_rows(self) -> list[Row]:
        """Without `jit`, under `vmap`, and under `jit` with the integer inputs traced too."""
        if not self.traceable:
            return []
        args, everything = (self.point, self.direction), (True,) * len(self.out_names)
        reverse = lambda f: derivatives.reverse(f, self.count, self.order)
        neighbour = [
            (x * self._rng.uniform(0.999, 1, x.shape)).astype(x.dtype) for x in self.inputs
        ]
        eager = lambda f: [derivatives.with_some_outputs(f, self.count, everything, self.point)]
        mapped = lambda f: self._compile(reverse(derivatives.under_vmap(f, neighbour)))(*args)
        rows = self._variant("no jit", eager) + self._variant("vmap", mapped)
        if self.f.integers:
            traced = lambda f, integers, *args: reverse(lambda xs: f(xs, integers))(*args)
            rows += self._variant(
                "jit",
                lambda f: self._compile(partial(traced, f))(
                    list(map(np.array, self.f.integers)), *args
                ),
            )
        return rows

    def absent_rows(self) -> list[Row]:
        """Each subset of absent cotangents gives what zeros in their place give."""
        count, f = self.count, self.f
        cases: list[tuple[int, str, Callable[..., Any], Any]] = []
        for mask, absent in _subsets(self.names[count:], self.names[count:]):
            seeds = [w * keep for w, keep in zip(self.point[count:], mask)]
            run = lambda p, _, mask=mask: derivatives.with_some_outputs(f, count, mask, p)
            cases.append((1, absent, run, ([*self.inputs, *seeds], self.direction)))
        grads = lambda names: [f"grad_{name}_grad" for name in names]
        for mask, absent in _subsets(grads(f.names), grads(f.owners)) if self.order > 1 else ():
            seeds = [v * (i < count and mask[i]) for i, v in enumerate(self.direction)]
            cases.append(
                (2, absent, partial(derivatives.with_some_inputs, f, mask), (self.point, seeds))
            )
        together = lambda *args: [run(*args) for _, _, run, _ in cases]
        results, error = _attempt(
            lambda: cases and self._compile(together)(self.point, self.direction)
        )

        def rows(i: int) -> Iterator[Row]:
            order, absent, run, zeroed = cases[i]
            got = self._compile(run)(self.point, self.direction) if error else results[i]
            fields = self._compare(self._names(order), got, self._reverse(*zeroed)[order - 1])
            yield self._row(f"no {absent}", order, CHECKED, **fields)

        guarded = lambda i: self._guarded(f"no {cases[i][1]}", cases[i][0], partial(rows, i))
        return [row for i in range(len(cases)) for row in guarded(i)]

    def narrow_rows(self) -> list[Row]:
        """In the dtypes the caller gave. Run this under the caller's float64 setting."""
        inputs = [_canonical(x) for x in self.f.inputs]
        if all(x.dtype == wide.dtype for x, wide in zip(inputs, self.inputs)):
            return []
        dtype = max((x.dtype for x in inputs), key=lambda dtype: float(jnp.finfo(dtype).eps))
        eps = float(jnp.finfo(dtype).eps)
        tolerance = Tolerance(max(self.rtol or 0, 4e-3, 30 * eps), 10 * eps * self.magnitude)

        def rows() -> Iterator[Row]:
            likes = [*inputs, *jax.eval_shape(self.f, inputs)] if self.traceable else inputs
            narrow = lambda xs: (
                [x.astype(like.dtype) for x, like in zip(xs, likes)] + xs[len(likes) :]
            )
            for k, got in enumerate(self._reverse(narrow(self.point), narrow(self.direction)), 1):
                fields = compare(self._names(k), got, self.gradients[k - 1], tolerance)
                yield self._row(dtype.name, k, CHECKED, **fields)

        self._reverse = self._compile(derivatives.reverse(self.f, self.count, self.order))
        return self._guarded(dtype.name, self.order, lambda: retried(lambda: list(rows())))


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if np.iscomplexobj(x) else float)


def _canonical(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))


def _subsets(names: Sequence[str], owners: Sequence[str]) -> Iterator[tuple[Mask, str]]:
    """Which arrays are present, and the names of the absent. Many arrays go by their owners."""
    labels = names if len(names) <= 4 else owners
    groups = list(dict.fromkeys(labels))
    sizes = range(1, len(groups)) if len(groups) <= 4 else (1, len(groups) - 1)
    for size in sizes:
        for absent in itertools.islice(itertools.combinations(groups, size), 8):
            yield tuple(label not in absent for label in labels), ", ".join(absent)


def _attempt(f: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return jax.block_until_ready(f()), None
    except Exception as error:
        return None, error


def retried(f: Callable[[], Any]) -> Any:
    """f(), where the float64 setting has just changed.

    While a trace of it is cached, JAX keeps the dtype it gave a NumPy array under the old setting.
    """
    result, error = _attempt(f)
    if error is None:
        return result
    del error
    jax.clear_caches()
    return jax.block_until_ready(f())


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
