"""Tell JAX's own functions from those that only look like them.

A user's `custom_jvp` round `jax.nn.softplus` has softplus's name, file and body. So a name only
says which function to compare with: the two must have the same formula and the same rules.
"""

import importlib
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from prim.graph import autodiff, bodies, walker
from prim.graph.bodies import bodies_of, form_of, once_for_each_body
from prim.graph.compat import Settings
from prim.graph.dataflow import is_copy, is_inexact, variables
from prim.graph.traits import Form, Layout, primitive_traits
from prim.graph.types import Aval, Eqn, Jaxpr, Literal, Value

# Where JAX has each public function of the traits table.
_HOMES = {
    name: module
    for module, names in {
        "jax.nn": "relu relu6 softplus log_sigmoid silu mish soft_sign",
        "jax.numpy": "logaddexp logaddexp2 hypot sinc i0",
        "jax.scipy.special": "logit log_ndtr xlogy xlog1py i1",
        "jax.numpy.linalg": "det",
    }.items()
    for name in names.split()
}
# No user can wrap a private function, so for these the name and the file are enough.
_PRIVATE = {"_logsumexp_impl": "logsumexp", "_softmax": "softmax", "_slogdet_lu": "slogdet"}
_ANY_ORDER = hash("an input whose axes may be transposed")


def _name(eqn: Eqn) -> str:
    source = bodies.source_of(eqn)
    return source.func_name if source and bodies.is_named_by_jax(eqn) else ""


def function_of(eqn: Eqn) -> str | None:
    """Which of the traits table's functions the equation calls, if any."""
    name = _name(eqn)
    if name in _PRIVATE:
        return _PRIVATE[name]
    if name == "norm":
        return name if norm_of(eqn) else None
    name = name.lstrip("_").removesuffix("_impl")
    return name if name in _HOMES and _is_the_same(eqn, name) else None


def has_jax_rule(eqn: Eqn) -> bool:
    """Whether it has JAX's rule for its own body. That of `custom_root` reads other operands."""
    is_jax = form_of(eqn) is Form.CUSTOM and (_name(eqn).startswith("_") or bool(function_of(eqn)))
    read = lambda body: variables([x for step in body.eqns for x in step.invars])
    return is_jax and all(set(body.invars) <= set(read(body)) for body in bodies_of(eqn))


@once_for_each_body
def _is_the_same(eqn: Eqn, name: str) -> bool:
    avals, settings = [atom.aval for atom in eqn.invars], Settings.current()
    if len(eqn.outvars) != 1 or (name == "det" and len(avals) != 1):
        return False
    out = eqn.outvars[0].aval
    if name == "det":  # its leading axes may be vmap's
        x = jax.core.ShapedArray([avals[0].shape[a] for a in matrix_order(eqn)], avals[0].dtype)
        references = (_reference(name, (x,), n, settings) for n in range(x.ndim - 1))
        return x.shape[:-2] == out.shape and _results(eqn, [_ANY_ORDER], True) in references
    # Under vmap the examples lead, so operands of other ranks do not line up from the right.
    if any(aval.ndim not in (0, out.ndim) for aval in avals):
        return False
    scalars = tuple(jax.core.ShapedArray((), a.dtype, weak_type=a.weak_type) for a in avals)
    return _results(eqn, range(len(avals)), True) == _reference(name, scalars, 0, settings)


@lru_cache(maxsize=512)
def _reference(name: str, avals: tuple[Aval, ...], vmaps: int, settings: Settings) -> Hashable:
    function = getattr(importlib.import_module(_HOMES[name]), name)
    for _ in range(vmaps):
        function = jax.vmap(function)
    try:
        jaxpr = jax.make_jaxpr(function)(*avals)
    except (TypeError, ValueError):
        return None
    return _formula(jaxpr, [_ANY_ORDER] if name == "det" else range(len(avals)), True)


def _formula(jaxpr: Jaxpr, xs: Sequence[int], rules: bool) -> tuple[int, ...]:
    """A hash of the arithmetic behind each result, which `vmap` leaves as it is."""
    hashes = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*xs, *map(_number, jaxpr.consts)]))
    read = lambda atom: _number(atom.val) if isinstance(atom, Literal) else hashes[atom]
    for eqn in jaxpr.eqns:
        hashes.update(zip(eqn.outvars, _results(eqn, list(map(read, eqn.invars)), rules)))
    return tuple(map(read, jaxpr.outvars))


def _number(value: Value) -> int:
    is_number = not isinstance(value, jax.core.Tracer) and np.size(value) == 1
    return hash(np.asarray(value).astype(complex).tobytes()) if is_number else id(value)


def _results(eqn: Eqn, xs: Sequence[int], rules: bool) -> tuple[int, ...]:
    form = form_of(eqn)
    if form is Form.GROUP:
        return _formula(bodies_of(eqn)[0], xs, rules)
    if is_copy(eqn):
        x, out = eqn.invars[0].aval, eqn.outvars[0].aval
        stays = primitive_traits(eqn).layout is Layout.ENTRYWISE
        is_cast = stays and (is_inexact(out) or not is_inexact(x))
        is_reordered = eqn.primitive is lax.transpose_p and xs[0] == _ANY_ORDER
        if is_cast or is_reordered or eqn.primitive is lax.broadcast_in_dim_p:
            return (xs[0],)
    if form is Form.CUSTOM:
        parts = _formula(bodies_of(eqn)[0], xs, rules), _rule(eqn) if rules else None
    else:
        inner = tuple(_formula(body, range(len(body.invars)), rules) for body in bodies_of(eqn))
        plain = [(k, v) for k, v in eqn.params.items() if isinstance(v, (int, tuple))]
        parts = (eqn.primitive, *xs), inner or repr(plain)
    return tuple(hash((parts, i)) for i in range(len(eqn.outvars)))


def _rule(eqn: Eqn) -> Hashable:
    if _name(eqn).startswith("_"):
        return _name(eqn)
    try:
        tangents = autodiff.tangent_map(eqn, autodiff.differentiable(eqn))
    except Exception as error:  # a rule may raise anything. JAX's xlogy does, for an integer.
        return str(error)
    return tangents.outputs, _formula(tangents.jaxpr, range(sum(tangents.inputs)), rules=False)


def matrix_order(eqn: Eqn) -> list[int]:
    """Under `vmap`, `det` starts by moving the examples' axes to the front, in this order."""
    order = list(range(eqn.invars[0].aval.ndim))
    for step in walker.equations(bodies_of(eqn)[0]):
        if step.primitive is lax.transpose_p:
            order = [order[axis] for axis in step.params["permutation"]]
        elif form_of(step) is None:
            break
    return order


class Norm(NamedTuple):
    order: float
    axes: tuple[int, ...]


def norm_of(eqn: Eqn) -> Norm | None:
    """Whether it is a smooth `jnp.linalg.norm`, which keeps its order and axes in its body."""
    if not bodies.is_group(eqn) or len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return None
    body = walker.splice(bodies_of(eqn)[0])
    last, steps = body.invars[0], []
    for step in body.eqns:  # each works on the one before
        if any(atom is not last and not isinstance(atom, Literal) for atom in step.invars):
            return None
        last = step.outvars[0]
        steps += [step] * (step.primitive not in (lax.broadcast_in_dim_p, lax.reshape_p))
    found = [step.primitive for step in steps]
    numbers = [float(a.val) for step in steps for a in step.invars if isinstance(a, Literal)]
    if found[1:] == [lax.reduce_sum_p, lax.sqrt_p] and found[0] in (lax.mul_p, lax.square_p):
        order = 2.0 if not numbers else 0.0
    elif found == [lax.abs_p, lax.pow_p, lax.reduce_sum_p, lax.pow_p] and len(numbers) == 2:
        order = numbers[0] if np.isclose(np.prod(numbers), 1, 1e-2) else 0.0
    else:
        return None
    total = steps[found.index(lax.reduce_sum_p)]
    is_whole = total.invars[0].aval.shape == eqn.invars[0].aval.shape and last is body.outvars[0]
    is_smooth = order >= 2 and order.is_integer()  # the others have a kink wherever one entry is 0
    return (
        Norm(order, total.params["axes"])
        if is_whole and is_smooth and total.params["axes"]
        else None
    )
