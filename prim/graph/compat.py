"""What differs between the versions of JAX, and how it spells its types and settings."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import jax
from jax.extend import core, linear_util
from jax.extend.core import Primitive, primitives
from jax.sharding import PartitionSpec

from prim.graph.types import Array, Atom, Aval, Eqn, Flat, Jaxpr, Value, Values, Var

# From 0.11 on, `inline=True` leaves the call in the jaxpr until it is lowered.
INLINE_EARLY: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


class Settings(NamedTuple):
    """The JAX settings at an op's call. Its rules are traced later, and must see the same."""

    precision: str | None
    x64: bool
    promotion: str
    rank_promotion: str
    mesh: jax.sharding.AbstractMesh

    @classmethod
    def current(cls) -> "Settings":
        config: Any = jax.config
        return cls(
            config.jax_default_matmul_precision,
            config.jax_enable_x64,
            config.jax_numpy_dtype_promotion,
            config.jax_numpy_rank_promotion,
            jax.sharding.get_abstract_mesh(),
        )

    def lenient(self) -> "Settings":
        """Strict promotion is about the user's operands, not about a rule's intermediates."""
        return self._replace(promotion="standard", rank_promotion="allow")

    @contextmanager
    def entered(self) -> Iterator[None]:
        with (
            jax.default_matmul_precision(self.precision),
            jax.enable_x64(self.x64),
            jax.numpy_dtype_promotion(self.promotion),
            jax.numpy_rank_promotion(self.rank_promotion),
            jax.sharding.use_abstract_mesh(self.mesh),
        ):
            yield


def closed(jaxpr: Jaxpr | core.Jaxpr) -> Jaxpr:
    """A jaxpr with its constants attached. Later versions have only this kind."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def build_jaxpr(
    like: Jaxpr,
    constants: dict[Var, Value] | None = None,
    invars: Sequence[Var] | None = None,
    outvars: Sequence[Atom] | None = None,
    eqns: Sequence[Eqn] | None = None,
) -> Jaxpr:
    """A new jaxpr that stands for the same source function as `like`, and has its other parts."""
    constants = dict(zip(like.constvars, like.consts)) if constants is None else constants
    own, given = (like.invars, like.outvars, like.eqns), (invars, outvars, eqns)
    invars, outvars, eqns = (old if new is None else new for old, new in zip(own, given))
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    debug_info = like.jaxpr.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr([*constants], [*invars], [*outvars], [*eqns], effects, debug_info)
    return Jaxpr(jaxpr, list(constants.values()))


def exported_primitives() -> dict[str, Primitive]:
    exports = (x for module in (jax.lax, jax.lax.linalg, primitives) for x in vars(module).values())
    return {x.name: x for x in exports if isinstance(x, Primitive)}


# Under jax_remat3, jax_custom_jvp3 and jax_custom_vjp3 these are all equations of one "high"
# primitive, whose parameter is an object of one of these private classes.
_HIGH = {
    "RematTraced": primitives.remat_p,
    "CheckpointName": primitives.name_p,
    "CustomJVPTraced": primitives.custom_jvp_call_p,
    "CustomVJPTraced": primitives.custom_vjp_call_p,
}


def _high(eqn: Eqn) -> Any:
    """The object of a high primitive's equation, under however many `vmap`s. Else None."""
    high = eqn.params.get("_prim") if eqn.primitive.name == "call_hi_primitive" else None
    while type(high).__name__ == "VmapOf":
        high = high.prim  # type: ignore[union-attr]
    return high


def primitive_of(eqn: Eqn) -> Primitive:
    """The equation's primitive, or the one that it would have with those three flags off."""
    if "_prim" not in eqn.params:
        return eqn.primitive
    kind = type(_high(eqn))
    is_own = kind.__module__.startswith("jax._src.")
    return _HIGH.get(kind.__name__, eqn.primitive) if is_own else eqn.primitive


def implementation(primitive: Primitive) -> Callable[..., Any]:
    """The function behind another library's primitive. JAX's sparse arrays keep theirs private."""
    module = sys.modules.get(f"jax.experimental.sparse.{primitive.name.split('_')[0]}")
    private = getattr(module, f"_{primitive.name}_impl", primitive.impl)
    return private if primitive == getattr(module, f"{primitive.name}_p", None) else primitive.impl


def checkpoint_params(eqn: Eqn) -> dict[str, Any]:
    """A checkpoint's `jaxpr`, `policy` and `prevent_cse`."""
    high = _high(eqn)
    return {"prevent_cse": True} | (eqn.params if high is None else high.params)


def custom_body(eqn: Eqn) -> Jaxpr:
    """What a function with a rule of its own computes, from all the equation's operands."""
    params = eqn.params
    if "call_jaxpr" in params:
        return closed(params["call_jaxpr"])
    avals = [atom.aval for atom in eqn.invars]
    if eqn.primitive is jax.lax.linear_solve_p:  # constants of matvec, vecmat, solve, its transpose
        lengths, solve = params["const_lengths"], core.jaxpr_as_fun(params["jaxprs"].solve)
        own = slice(sum(lengths[:2]), sum(lengths[:3]))
        return jax.make_jaxpr(lambda *xs: solve(*xs[own], *xs[sum(lengths) :]))(*avals)
    return jax.make_jaxpr(lambda *xs: eqn.primitive.to_lojax(*xs, **params))(*avals)


def custom_source(eqn: Eqn) -> core.DebugInfo | None:
    """The name and the file of a function with a rule of its own."""
    if "call_jaxpr" in eqn.params:
        return closed(eqn.params["call_jaxpr"]).jaxpr.debug_info
    traced = getattr(_high(eqn), "traced", None)
    return None if traced is None else closed(traced.jaxpr).jaxpr.debug_info


def rule_holders(eqn: Eqn) -> list[object]:
    """Objects that live as long as a custom rule does, and that no other rule shares."""
    params = eqn.params
    if eqn.primitive is jax.lax.linear_solve_p:
        return [params["jaxprs"].matvec, params["jaxprs"].solve]
    thunks = [params[name].f for name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk") if name in params]
    return thunks or [params["_prim"]]


def bind_params(eqn: Eqn) -> dict[str, object]:
    """What the equation's primitive is bound with.

    JAX keeps a `custom_vjp`'s forward pass for each choice of active operands, but the layout of
    its residuals only for the last that it tried. We try several, so the others must be forgotten.
    """
    params = eqn.params
    if thunk := params.get("fwd_jaxpr_thunk"):

        def forward(*active: bool) -> object:
            kept = inspect.getclosurevars(thunk.f).nonlocals.get("cells", {})
            if list(kept) != [active]:
                kept.clear()
            return thunk.call_wrapped(*active)

        wrapped = linear_util.wrap_init(forward, debug_info=thunk.debug_info)
        params = params | {"fwd_jaxpr_thunk": wrapped}
    return eqn.primitive.get_bind_params(params)


def scan_arity(eqn: Eqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(constants), len(carry)


def pins_sharding(eqn: Eqn) -> bool:
    """Whether a `jit` equation constrains shardings, so that inlining it would lose them."""
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def varying_axes(aval: Aval) -> frozenset[str]:
    """The `shard_map` axes along which a value differs from device to device."""
    return aval.mat.varying


def vary(x: Array, axes: frozenset[str]) -> Array:
    """Mark x as varying along `axes` too. The transpose of this cast is the `psum`."""
    lacking = tuple(axes - varying_axes(jax.typeof(x)))
    return jax.lax.pcast(x, lacking, to="varying") if lacking else x


def is_split(aval: Aval) -> bool:
    """Whether a type says that the value is sharded, as it does on a mesh with explicit axes."""
    return any(axis is not None for axis in aval.sharding.spec)


def with_automatic_axes(f: Flat, out_avals: Sequence[Aval]) -> Callable[..., Values]:
    """f, with the compiler choosing the shardings inside it, for results of the given types.

    With explicit axes, JAX wants an `out_sharding` for a contraction, a gather or a scatter.
    """
    specs = [aval.sharding.spec for aval in out_avals]

    def run(*xs: Value) -> Values:
        found: list[bool] = []

        def filled(*xs: Value) -> Values:
            outs = f(*xs)
            found.extend(out is not None for out in outs)
            return [
                jax.numpy.zeros(a.shape, a.dtype) if y is None else y
                for y, a in zip(outs, out_avals)
            ]

        outs = jax.sharding.auto_axes(filled, out_sharding=specs)(*xs)
        return [out if is_found else None for out, is_found in zip(outs, found)]

    return run


def unsplit_zeros(aval: Aval) -> Array:
    """Zeros that vary as the type does, but leave their sharding to the compiler."""
    return vary(jax.numpy.zeros(aval.shape, aval.dtype), varying_axes(aval))


def unsplit(aval: Aval) -> Aval:
    return aval.update(sharding=aval.sharding.update(spec=PartitionSpec(*[None] * aval.ndim)))


def split_like(aval: Aval, operands: Sequence[Aval]) -> Aval:
    """A result's type, with each axis sharded as an operand's axis of the same size is."""
    sharded = [(n, axis) for a in operands for n, axis in zip(a.shape, a.sharding.spec) if axis]
    spec: list[str | None] = []
    for size in aval.shape:
        spec.append(next((axis for n, axis in sharded if n == size and axis not in spec), None))
    return aval.update(
        sharding=operands[0].sharding.update(
            mesh=jax.sharding.get_abstract_mesh(), spec=PartitionSpec(*spec)
        )
    )


def manual_axes(eqn: Eqn) -> frozenset[str]:
    """The axes that a `shard_map` maps over."""
    return eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]


@cache
def soft_sign_is_straight_at_0() -> bool:
    """Whether `jax.nn.soft_sign` has its own rule, under which its higher derivatives at 0 are 0.
    Earlier versions have none, and give the derivatives from the right."""
    return "custom_jvp" in str(jax.make_jaxpr(jax.nn.soft_sign)(0.0))


def example_of(batch: Array) -> Aval:
    """The type of one item along an array's first axis."""
    return core.mapped_aval(batch.shape[0], 0, jax.typeof(batch))
