"""A few seeds of each fuzzer. `python tests/fuzz` runs more."""

import formulas
import programs
import pytest


@pytest.mark.parametrize("seed", [*range(12), 364, 603, 624, 690, 842, 1210])
def test_formulas(seed):
    formulas.check(seed)


@pytest.mark.parametrize("step", range(len(programs.STEPS)))
def test_each_step_by_each_sparse_method(step):
    for method in range(3 + (step % 4 == 0)):
        programs.check(8 * step + 1, step, tool=(step + method) % 2, method=method, length=1)


@pytest.mark.parametrize("seed", range(26))
def test_programs(seed):
    programs.check(seed, tool=seed % 8, length=3, run=programs.uncompiled)


def test_an_index_out_of_range_in_a_region():
    programs.check(1340)
