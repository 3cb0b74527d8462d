"""Put a call in a context, give that to a tool, and compare the result with plain JAX's."""

import warnings
from typing import NamedTuple

import harnesses
import jax
import numpy as np
import public_api
from contexts import CONTEXTS
from public_api import seeded
from tools import TOOLS
from uncompiled import uncompiled

TOLERANCES = {64: 1e-7, 32: 1e-3, 16: 0.1, 8: 1}  # of the largest entry, by the narrowest float

# JAX's modes differ at an index out of range, and some functions have only one. Any may be met.
MODES = [(jax.jacrev, jax.jacfwd), (jax.jacfwd, jax.jacfwd), (jax.jacrev, jax.jacrev)]


class Case(NamedTuple):
    name: str
    context: int
    tool: int

    def __str__(self):
        return f"{self.name}-{CONTEXTS[self.context].__name__}-{TOOLS[self.tool].__name__}"


def cases(seed=0):
    """Each function meets every context and every tool once, and each harness one of each."""
    found = []
    for name in public_api.NAMES:
        tools = seeded(name, seed).permutation(len(TOOLS)).tolist()
        found += [Case(name, context, tool) for context, tool in enumerate(tools)]
    for name in harnesses.names():
        found.append(Case(name, *seeded(name, seed).integers([len(CONTEXTS), len(TOOLS)]).tolist()))
    return [found[i] for i in seeded(seed).permutation(len(found))]


def _error(found, expected):
    """Relative to the largest entry of each array. Where JAX is not finite, prim may be anything."""
    errors = [0.0]
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        (a, b), is_finite = (np.asarray(y, float) for y in (a, b)), np.isfinite(b)
        assert a.shape == b.shape
        scale = abs(b[is_finite]).max(initial=0)
        errors.append(np.nan_to_num(abs(a - b)[is_finite], nan=np.inf).max(initial=0) / (scale or 1))
    return max(errors)


def _references(expected, x, run):
    for modes in MODES:
        try:
            yield run(lambda x, modes=modes: expected(x, modes))(x)
        except Exception:  # JAX lacks this derivative
            continue


def check(case, compiled=False):
    """How many of the results JAX has too. It raises if prim disagrees. It needs float64.

    The programs run in NumPy, which is quicker than to compile them. XLA has the last word.
    """
    source = public_api if case.name in public_api.FUNCTIONS else harnesses
    rng, call, count = seeded(str(case)), source.call_of(case.name), 0
    assert call, f"Spell out {case.name} in public_api.py, or skip it there with a reason."
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            f, x, bits = CONTEXTS[case.context](call, rng)
            jax.eval_shape(f, x)
        except Exception:  # JAX does not take the call there
            return 0
        for found, expected in TOOLS[case.tool](f, x, rng):
            count += _agrees(found, expected, x, TOLERANCES[bits], compiled)
    return count


def _agrees(found, expected, x, tolerance, compiled):
    for run in [uncompiled] * (not compiled) + [jax.jit]:
        errors, result = [], None
        for reference in _references(expected, x, run):
            if not any(np.isfinite(y).any() for y in jax.tree.leaves(reference)):
                return False
            if result is None:
                result = found(x) if hasattr(found, "is_eager") else run(found)(x)
            errors.append(_error(result, reference))
            if errors[-1] <= tolerance:
                return True
        if not errors:
            return False
    raise AssertionError(f"prim is off by {min(errors):.1e} of JAX's largest entry")
