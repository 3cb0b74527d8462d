import gc

import pytest

from prim.core.overhead import without_overhead


@pytest.mark.parametrize("thresholds", [(700, 10, 10), (0, 10, 10)])
def test_the_collector_is_left_as_it_was_found(thresholds):
    before = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        inside = without_overhead(lambda: without_overhead(gc.get_threshold))
        assert inside[2] > thresholds[2] and bool(inside[0]) == bool(thresholds[0])
        with pytest.raises(ZeroDivisionError):
            without_overhead(lambda: 1 / 0)
        assert gc.get_threshold() == thresholds
    finally:
        gc.set_threshold(*before)
