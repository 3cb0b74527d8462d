"""All that depends on the version of JAX, or on how it spells its types and settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, mapped_aval
from jax.sharding import PartitionSpec

Aval = Any  # a jax.core.ShapedArray: a shape, a dtype and a sharding

# From 0.11 on, `inline=True` leaves the call in the jaxpr until it is lowered.
INLINE_EARLY: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


class Settings(NamedTuple):
    """The JAX settings at an op's call. Its rules are traced later, and must see the same."""

    precision: Any
    x64: bool
    promotion: Any
    rank_promotion: Any
    mesh: Any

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


def closed(jaxpr: Any) -> ClosedJaxpr:
    """A jaxpr with its constants attached. Later versions have only this kind."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def build_jaxpr(
    like: ClosedJaxpr,
    constants: dict[Any, Any],
    invars: Sequence[Any],
    outvars: Sequence[Any],
    eqns: Sequence[JaxprEqn],
) -> ClosedJaxpr:
    """A new jaxpr that stands for the same source function as `like`."""
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    debug_info = like.jaxpr.debug_info.with_unknown_names()
    jaxpr = Jaxpr(list(constants), list(invars), list(outvars), list(eqns), effects, debug_info)
    return ClosedJaxpr(jaxpr, list(constants.values()))


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(constants), len(carry)


def pins_sharding(eqn: JaxprEqn) -> bool:
    """Whether a `jit` equation constrains shardings, so that inlining it would lose them."""
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def varying_axes(aval: Aval) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs from device to device."""
    return aval.mat.varying


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """Mark x as varying along `axes` too. The transpose of this cast is the `psum`."""
    lacking = tuple(axes - varying_axes(jax.typeof(x)))
    return jax.lax.pcast(x, lacking, to="varying") if lacking else x


def is_split(aval: Aval) -> bool:
    """Whether a type says that the value is sharded, as it does on a mesh with explicit axes."""
    return any(axis is not None for axis in aval.sharding.spec)


def with_automatic_axes(f: Any, out_avals: Sequence[Aval]) -> Any:
    """f, with the compiler choosing the shardings inside it, for results of the given types.

    With explicit axes, JAX wants an `out_sharding` for a contraction, a gather or a scatter.
    """
    specs = [aval.sharding.spec for aval in out_avals]

    def run(*xs: Any) -> list[Any]:
        found: list[bool] = []

        def filled(*xs: Any) -> list[Any]:
            outs = f(*xs)
            found.extend(out is not None for out in outs)
            return [
                jax.numpy.zeros(a.shape, a.dtype) if y is None else y
                for y, a in zip(outs, out_avals)
            ]

        outs = jax.sharding.auto_axes(filled, out_sharding=specs)(*xs)
        return [out if is_found else None for out, is_found in zip(outs, found)]

    return run


def unsplit_zeros(aval: Aval) -> Any:
    """Zeros that vary as the type does, but leave their sharding to the compiler."""
    return vary(jax.numpy.zeros(aval.shape, aval.dtype), varying_axes(aval))


def unsplit(aval: Aval) -> Aval:
    return aval.update(sharding=aval.sharding.update(spec=PartitionSpec(*[None] * aval.ndim)))


def split_like(aval: Aval, operands: Sequence[Aval]) -> Aval:
    """A result's type, with each axis sharded as an operand's axis of the same size is."""
    sharded = [(n, axis) for a in operands for n, axis in zip(a.shape, a.sharding.spec) if axis]
    spec: list[Any] = []
    for size in aval.shape:
        spec.append(next((axis for n, axis in sharded if n == size and axis not in spec), None))
    return aval.update(
        sharding=operands[0].sharding.update(
            mesh=jax.sharding.get_abstract_mesh(), spec=PartitionSpec(*spec)
        )
    )


def rebuild_region(eqn: JaxprEqn, body: Any) -> Any:
    """The `checkpoint` or `shard_map` that made an equation, around another function."""
    params = eqn.params
    if eqn.primitive.name != "shard_map":
        return jax.checkpoint(body, prevent_cse=params["prevent_cse"], policy=params["policy"])
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"],
        check_vma=params["check_vma"],
    )


@cache
def soft_sign_is_straight_at_0() -> bool:
    """Whether `jax.nn.soft_sign` has its own rule, under which its higher derivatives at 0 are 0.

    Earlier versions have none, and give the derivatives from the right.
    """
    return "custom_jvp" in str(jax.make_jaxpr(jax.nn.soft_sign)(0.0))


def example_of(batch: Any) -> Aval:
    """The type of one item along an array's first axis."""
    return mapped_aval(batch.shape[0], 0, jax.typeof(batch))
