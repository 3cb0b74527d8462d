"""XLA copies cheap code into each of its readers. Along an unrolled stencil or integrator, a
derivative's program then grows with the square of the steps. Storing a few values ends that."""

from collections import Counter
from collections.abc import Callable

from prim.graph.dataflow import is_inexact, variables
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Apply, Eqn, Jaxpr, Value, Values, Var

_FORKS = 8  # values with several readers, on a path from one stored value to the next


def is_product(eqn: Eqn) -> bool:
    """Whether it is a matrix product or a convolution, whose result XLA always stores."""
    row = primitive_traits(eqn)
    return row.calculus is Calculus.BILINEAR and row.layout is not Layout.ENTRYWISE


def storing(jaxpr: Jaxpr, apply: Apply, barrier: Callable[[Value], Value]) -> Apply:
    """`apply`, with a barrier on the results that should be stored."""
    readers = Counter(var for eqn in jaxpr.eqns for var in set(variables(eqn.invars)))
    forks, stored = dict[Var, int](), set[Var]()
    for eqn in jaxpr.eqns:
        before = max((forks.get(var, 0) for var in variables(eqn.invars)), default=0)
        for var in eqn.outvars:
            if is_inexact(var.aval) and not is_product(eqn):
                forks[var] = (before + (readers[var] > 1)) % _FORKS
                if forks[var] < before:
                    stored.add(var)

    def with_barriers(eqn: Eqn, xs: Values) -> Values:
        return [barrier(y) if var in stored else y for var, y in zip(eqn.outvars, apply(eqn, xs))]

    return with_barriers if stored else apply
