"""A seeded part of the corpus, or with --all the whole. `python tests/corpus` lists failures."""

import comparison
import jax
import public_api
import pytest

with jax.enable_x64():
    CASES = comparison.cases()


@pytest.mark.sweep(60)
@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case)[-150:])
def test_prim_agrees_with_jax(case, x64):
    if not comparison.check(case):
        pytest.skip("JAX has no finite derivative of this program")


@pytest.mark.slow
def test_each_public_function_is_called_or_is_skipped_by_name(x64):
    assert [name for name in public_api.NAMES if not public_api.spelling_of(name)] == []
