"""Put a call in a context, give that to a tool, and compare the result with plain JAX's."""

import traceback
import warnings
from contextlib import suppress
from typing import NamedTuple

import harnesses
import jax
import numpy as np
import public_api
import pytest
from contexts import CONTEXTS, with_constants
from public_api import seeded
from tools import MODES, TOOLS
from uncompiled import uncompiled

from prim.core.overhead import without_overhead

TOLERANCES = {64: 1e-7, 32: 1e-3, 16: 0.1, 8: 1}  # of the largest entry, by the narrowest float

TOGETHER = 4  # calls in one program


class Case(NamedTuple):
    names: tuple[str, ...]
    context: int
    tool: int

    def __str__(self):
        return "-".join([*self.names, CONTEXTS[self.context].__name__, TOOLS[self.tool].__name__])


def cases(seed=0):
    """Each function meets every context and every tool once, and each harness one of each."""
    found, groups = (
        [],
        lambda xs: [tuple(xs[i : i + TOGETHER]) for i in range(0, len(xs), TOGETHER)],
    )
    for names in groups(public_api.NAMES):
        tools = seeded(names, seed).permutation(len(TOOLS)).tolist()
        found += [Case(names, context, tool) for context, tool in enumerate(tools)]
    for names in groups(sorted(harnesses.names())):
        found.append(
            Case(names, *seeded(names, seed).integers([len(CONTEXTS), len(TOOLS)]).tolist())
        )
    return [found[i] for i in seeded(seed).permutation(len(found))]


def _error(found, expected, least=0):
    """Relative to each array's largest entry, or to `least`. It counts only where JAX is finite."""
    errors = [0.0]
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        (a, b), is_finite = (np.asarray(y, float) for y in (a, b)), np.isfinite(b)
        assert a.shape == b.shape
        scale = abs(b[is_finite]).max(initial=least)
        errors.append(
            np.nan_to_num(abs(a - b)[is_finite], nan=np.inf).max(initial=0) / (scale or 1)
        )
    return max(errors)


def _references(expected, x, run):
    for modes in MODES:
        try:
            yield run(lambda x, modes=modes: expected(x, modes))(x)
        except Exception:  # JAX lacks this derivative
            continue


def check(case, compiled=False):
    """How many of its calls JAX has derivatives for. It raises if prim disagrees with JAX.

    It needs float64. The programs run in NumPy, which is quicker. XLA has the last word.
    """
    rng, calls = seeded(str(case)), list(map(_call_of, case.names))
    if seeded(str(case), "constants").random() < 0.4:
        calls = list(map(with_constants, calls))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            f, x, bits = CONTEXTS[case.context](calls, rng)
            jax.eval_shape(f, x)
        except Exception:  # JAX does not take a call there
            pairs = []
        else:
            pairs = TOOLS[case.tool](f, x, rng)
        counts = np.all if len(calls) > 1 else np.any  # one call's NaN may hide the others
        try:
            agree = [_agrees(*pair, x, TOLERANCES[bits], counts, compiled) for pair in pairs]
        except (OverflowError, ValueError, NotImplementedError) as error:
            with pytest.raises(type(error)):  # JAX cannot lower some calls on narrow dtypes
                jax.jit(f).lower(x)
            agree = []
        except AssertionError:  # unless JAX's rule changes the value, as eigh's does of a triangle
            if _error(jax.jit(lambda x: jax.jvp(f, [x], [x])[0])(x), jax.jit(f)(x)) < 0.01:
                raise
            agree = []
    if agree and counts(agree):
        return len(calls)
    halves = case.names[: len(calls) // 2], case.names[len(calls) // 2 :]
    return sum(check(case._replace(names=h), compiled) for h in halves) if len(calls) > 1 else 0


def outcome(case):
    """The case, how many of its calls were compared, and its error."""
    try:
        return case, without_overhead(lambda: check(case)), ""
    except (Exception, pytest.fail.Exception) as error:
        return case, 0, " ".join(traceback.format_exception_only(error)[0].split())[:200]


def _call_of(name):
    return (public_api if name in public_api.FUNCTIONS else harnesses).call_of(name)


def _agrees(found, expected, x, tolerance, counts, compiled):
    if not compiled and x.dtype != np.float32:  # XLA flushes subnormals to 0, and NumPy does not
        with suppress(Exception):
            return _compared(uncompiled, found, expected, x, tolerance, counts)
    try:
        return _compared(jax.jit, found, expected, x, tolerance, counts)
    except AssertionError:  # where its terms underflow, JAX's own result depends on what runs it
        if x.dtype != np.float32:
            raise
        first, second = (next(_references(expected, x, r), None) for r in (jax.jit, uncompiled))
        if second is not None and _error(second, first) > 100 * tolerance:
            return False
        wide = lambda x, modes: expected(x.astype(float), modes)
        with suppress(Exception):  # or it is JAX's float32 that is off, beside its own float64
            if _compared(jax.jit, found, wide, x, tolerance, counts):
                return True
        raise


def _compared(run, found, expected, x, tolerance, counts):
    errors, result = [], None
    least = 1e-8 if x.dtype == np.float64 else 0  # JAX's 0 may be a sum's rounding, of 1e-16
    for reference in _references(expected, x, run):
        if not counts([counts(np.isfinite(y)) for y in jax.tree.leaves(reference)]):
            return False
        if result is None:
            result = found(x, run) if hasattr(found, "is_eager") else run(found)(x)
        errors.append(_error(result, reference, least))
        if errors[-1] <= tolerance:
            return True
    assert not errors, f"prim is off by {min(errors):.1e} of JAX's largest entry"
    return False
