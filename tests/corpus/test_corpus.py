"""A seeded part of the corpus, or with --all the whole. `python tests/corpus` lists failures."""

import comparison
import jax
import numpy as np
import public_api
import pytest
from jax.extend.core import jaxpr_as_fun

from prim.graph import compat, walker
from prim.graph.bounds import Bounds

with jax.enable_x64():
    CASES = comparison.cases()


@pytest.mark.sweep(140)
@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case)[-150:])
def test_prim_agrees_with_jax(case, x64):
    if not comparison.check(case):
        pytest.skip("JAX has no finite derivative of this program")


@pytest.mark.slow
def test_each_public_function_is_called_or_is_skipped_by_name(x64):
    assert [name for name in public_api.NAMES if not public_api.spelling_of(name)] == []


@pytest.mark.sweep(12)
@pytest.mark.parametrize("name", public_api.NAMES)
def test_bounds_hold_what_jax_computes(name, x64):
    function, arrays = public_api.call_of(name)
    jaxpr = walker.inline(jax.make_jaxpr(lambda *xs: function(*xs))(*arrays))
    floats = [v for eqn in jaxpr.eqns for v in eqn.outvars if str(v.aval).startswith("float64")]
    run = jaxpr_as_fun(compat.build_jaxpr(jaxpr, outvars=floats))
    bounds, wide = (
        Bounds(jaxpr),
        [3 * x - 2 if x.dtype == float and "while" not in str(jaxpr) else x for x in arrays],
    )
    for var, value in zip(floats, jax.jit(run)(*wide)):
        low, high = bounds[var]
        assert not np.any((value < low - 1e-6 * abs(low)) | (value > high + 1e-6 * abs(high)))
