"""`prim.check`: run the comparisons, and find the rule to blame for a failure."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from prim.checking import derivatives
from prim.checking.report import Report, Row
from prim.checking.subject import Subject
from prim.checking.trial import Trial, retried, widened
from prim.core import walker
from prim.core.batching import Mapped
from prim.core.binding import Application, Site
from prim.core.compat import Settings
from prim.core.errors import RuleError
from prim.core.jaxprs import Values
from prim.core.op import Op
from prim.core.primitive import Call, call_of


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
    float64. If a comparison fails, each op inside f is checked at the values it was called with.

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
        for inner in _ops_inside(subject, int(order)):
            if failed := [row for row in run(inner) if row.status == "failed"]:
                rows += failed
    return Report(subject.name, tuple(rows))


def _rows(f: Subject, order: int, modes: Sequence[str], rtol: float | None, seed: int) -> list[Row]:
    widen = _runs_in_float64(f)
    with jax.enable_x64(widen or Settings.current().x64):
        is_constant = not f.inputs or not _has_outputs(f)
    if is_constant:
        if f.op and not f.op.wrt:
            f([])
            return [Row(f.name, "rev", 0, "", "ok", note="it has no derivative")]
        note = "no float output depends on a float input"
        return [Row(f.name, "rev", 1, "", "unavailable", note=note)]
    with jax.default_matmul_precision("highest"):  # not TF32 or bfloat16, on devices that have them
        with jax.enable_x64(widen or Settings.current().x64):
            trial = Trial(f, order, rtol, seed, widen)
            rows = trial.reverse_rows() if "rev" in modes else []
            sound = bool(rows) and not any(row.status == "failed" for row in rows)
            rows += trial.forward_rows() if "fwd" in modes else []
            if sound:  # these are compared with reverse mode
                rows += trial.hessian_rows() if "fwd" in modes and order > 1 else []
                rows += trial.transformed_rows() + trial.absent_rows()
        rows += trial.narrow_rows() if sound else []
    return _blamed(f.op, sorted(rows, key=lambda row: row.order))


def _has_outputs(f: Subject) -> bool:
    try:
        return bool(jax.eval_shape(f, f.inputs))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return bool(f(list(map(jnp.asarray, f.inputs))))


def _runs_in_float64(f: Subject) -> bool:
    """A float32 carry in a `scan`, or a callback that declares float32, does not."""

    def run() -> Any:
        inputs = [jnp.asarray(widened(x)) for x in f.inputs]
        try:
            return jax.jit(lambda inputs: f(inputs))(inputs)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return f(inputs)

    with jax.enable_x64(True):
        try:
            retried(run)
        except RuleError:
            raise
        except Exception:
            return False
    return True


def _blamed(op: Op | None, rows: list[Row]) -> list[Row]:
    """Reverse mode at order 1 runs only the grad rule. All else runs the double-grad rule too."""
    if op is None or not op._rules or op.kind == "composite":
        return rows
    first = [row for row in rows if row.order == 1 and not row.mode.startswith("fwd")]
    grad_is_wrong = any(row.status == "failed" for row in first)
    role = "grad" if grad_is_wrong or "double_grad" not in op._rules else "double_grad"
    rule = f"{op.name}_{role}"
    if (own := op._rules[role].function.__name__) != f"{op.__name__}_{role}":
        rule += f" ({own})"
    return [replace(row, rule=rule) if row.status == "failed" else row for row in rows]


def _ops_inside(f: Subject, order: int) -> list[Subject]:
    """The ops that f and its derivatives call, at their first arguments: the user's, if any."""
    found: dict[Site, Values] = {}

    def keep(call: Call, *operands: Any) -> None:
        xs = [np.asarray(x) for x in operands]
        while isinstance(call, Mapped):
            xs, call = [x[0] if batched else x for x, batched in zip(xs, call.batched)], call.inner
        if isinstance(call, Application) and call.site.rules and call.site.op is not f.op:
            found.setdefault(call.site, xs)

    def record(eqn: JaxprEqn, operands: Values) -> None:
        if call := call_of(eqn):
            if call.role == "op":
                jax.debug.callback(partial(keep, call), *operands)
            walker.walk(call.body(), operands, record)

    def derivative(k: int, inputs: Values) -> Any:
        point = [*inputs, *map(jnp.ones_like, f(inputs))]
        return derivatives.reverse(f, len(inputs), k)(point, list(map(jnp.ones_like, point)))

    for k in (order - 1, 0):  # a rule may be what raises
        try:
            jax.jit(walker.transformed(partial(derivative, k), record))(f.inputs)
            jax.effects_barrier()
            break
        except Exception:
            continue
    # One call of each of our ops is enough. A user's may be wrong only for some arguments.
    chosen = {site.op if site.op._ours else site: site for site in reversed(found)}
    sites = sorted(chosen.values(), key=lambda site: site.op._ours)
    if sites and not sites[0].op._ours:
        sites = [site for site in sites if not site.op._ours]
    return [_subject(site, found[site]) for site in sites]


def _subject(site: Site, operands: Values) -> Subject:
    bound = site.op._signature.python.bind_partial()
    bound.arguments.update(site.arguments(operands))
    return Subject(site.op, bound.args, bound.kwargs)
