"""`prim.check`: which comparisons run, in which precision."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.checking.assumptions import kind_rows, operator_rows
from prim.checking.blame import blamed, ops_inside
from prim.checking.boundaries import Tie, find_ties
from prim.checking.precision import canonical, widened, widest
from prim.checking.references import forward_rows, reverse_rows
from prim.checking.report import Report, Row
from prim.checking.subject import NEEDS_VALUES, Subject
from prim.checking.trial import Trial
from prim.checking.variants import (
    absent_rows,
    hessian_rows,
    linearity_rows,
    narrow_rows,
    transformed_rows,
)
from prim.graph.types import Values


def check(
    f: Callable[..., Any],
    *args: Any,
    order: int = 2,
    kwargs: dict[str, Any] | None = None,
    modes: Sequence[str] = ("rev", "fwd"),
    rtol: float | None = None,
    seed: int = 0,
) -> Report:
    """Check the derivatives of an op or any JAX function at `args`, up to `order`.

    The references are `jax.grad` of the same function with no rules, and central differences in
    float64. An op's kind and the high-order operators are checked too. If a comparison fails, each
    op inside f is checked at the values it was called with. The report also lists the `ties`, as
    `explain` does.

    Args:
        args: f's arguments, which may be pytrees. Their floats are differentiated.
        kwargs: f's keyword arguments.
        modes: "rev" for reverse mode, "fwd" for forward mode, or both.
        rtol: the error allowed, relative to a derivative's largest entry. By default 1e-6.
        seed: for the random directions.

    >>> import prim
    >>> prim.check(prim.index_add, [1.0, 2.0], [0, 0], 0, [3.0, 4.0]).ok
    True
    """
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if not callable(f):
        raise TypeError(f"check: f must be an op or a function, but is {f!r}.")
    if not args and not kwargs:
        raise TypeError("check: args is empty. Give the point to check at, as in check(f, x).")
    if isinstance(order, bool) or not isinstance(order, (int, np.integer)) or order < 1:
        raise ValueError(f"check: order is {order!r}. Give a whole number, 1 or more.")
    if not modes or not set(modes) <= {"rev", "fwd"}:
        raise ValueError(f"check: modes is {modes!r}. Choose from: 'rev', 'fwd'.")
    if rtol is not None and not rtol >= 0:
        raise ValueError(f"check: rtol is {rtol!r}. Give a number, 0 or more.")
    run = partial(_rows, order=int(order), modes=modes, rtol=rtol, seed=seed)
    subject = Subject(f, args, kwargs or {})
    rows = run(subject)
    if any(row.status == "failed" for row in rows):
        for inner in ops_inside(subject, int(order)):
            if failed := [row for row in run(inner) if row.status == "failed"]:
                rows += failed
    return Report(subject.name, tuple(rows), _ties(subject))


def _ties(f: Subject) -> tuple[Tie, ...]:
    inputs = list(map(jnp.asarray, f.inputs))
    try:
        return find_ties(jax.make_jaxpr(f)(inputs), inputs)
    except Exception:  # f needs its values or raises, and the rows say so
        return ()


def _rows(f: Subject, order: int, modes: Sequence[str], rtol: float | None, seed: int) -> list[Row]:
    with jax.default_matmul_precision("highest"):  # not TF32 or bfloat16, on devices that have them
        with widest(f) as widen:
            inputs = list(map(widened if widen else canonical, f.inputs))
            if not inputs or not _has_outputs(f, inputs):
                return [_constant_row(f)]
            trial = Trial(f, order, rtol, seed, widen)
            rows = reverse_rows(trial) + linearity_rows(trial) if "rev" in modes else []
            sound = bool(rows) and not any(row.status == "failed" for row in rows)
            rows += forward_rows(trial) if "fwd" in modes else []
            if sound:  # these are compared with reverse mode
                rows += hessian_rows(trial) if "fwd" in modes and order > 1 else []
                rows += transformed_rows(trial) + absent_rows(trial)
            kinds = kind_rows(trial)
            is_right = sound and not any(row.status == "failed" for row in rows)
            rows += kinds + (operator_rows(trial) if is_right else [])
        rows += narrow_rows(trial) if sound else []
    return blamed(f.op, sorted(rows, key=lambda row: row.order))


def _constant_row(f: Subject) -> Row:
    if f.op and not f.op.wrt:
        f([])
        return Row(f.name, "rev", 0, "", "ok", note="it has no derivative")
    return Row(f.name, "rev", 1, "", "unavailable", note="no float output depends on a float input")


def _has_outputs(f: Subject, inputs: Values) -> bool:
    try:
        return bool(jax.eval_shape(f, inputs))
    except NEEDS_VALUES:
        return bool(f(list(map(jnp.asarray, inputs))))
