"""A call of each primitive of the traits table that has a float result, on rows of floats."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives
from jax.lax import linalg

from prim.graph import traits, walker
from prim.graph.traits import Calculus, Layout

# Every example takes an array of this shape, with entries from 0.2 to 0.8.
SHAPE = (3, 4, 4)
AT = np.array([2, 0, 2])


def definite(x):
    return x @ x.mT + jnp.eye(4)


def parts(z):
    return z.real + 2 * z.imag


def custom(decorator):
    f = decorator(lambda x: jnp.sin(x) * x.sum(-1, keepdims=True))
    if decorator is jax.custom_jvp:
        f.defjvp(lambda xs, ts: jax.jvp(f.fun, xs, ts))
    else:
        f.defvjp(lambda x: (f(x), x), lambda x, g: jax.vjp(f.fun, x)[1](g))
    return f


def pool(start, combine):
    return lambda x: lax.reduce_window(x, start, combine, (1, 2, 2), (1, 1, 2), "SAME")


def write(name):
    return lambda x: getattr(x.at[:, AT[:2], 1:3], name)(x[:, 2:, :2] ** 2)


def pooled_cotangent(x):
    return jax.vjp(pool(-np.inf, lax.max), x)[1](x[..., :2])[0]


EXAMPLES = {
    "add_any": lambda x: primitives.add_jaxvals_p.bind(x, x * x),
    "real": lambda x: lax.complex(x, x * x).real,
    "imag": lambda x: lax.complex(x, x * x).imag,
    "complex": lambda x: parts(lax.complex(x, x * x)),
    "conj": lambda x: parts(lax.conj(lax.complex(x, x * x))),
    "convert_element_type": lambda x: parts(x.astype(jnp.complex64)),
    "copy": jnp.copy,
    "name": lambda x: checkpoint_name(x, "x"),
    "select_n": lambda x: lax.select(np.indices(SHAPE)[2] > 1, x, x * x),
    "clamp": lambda x: lax.clamp(x * x, x.mT, x + 0.1),
    "reduce_precision": lambda x: lax.reduce_precision(x, 8, 23),
    "integer_pow": lambda x: x**-2,
    "acosh": lambda x: lax.acosh(x + 1),
    "polygamma": lambda x: lax.polygamma(1.0, x),
    "polynomial": lambda x: lax.polynomial(x, [1.0, 2.0, 3.0]),
    "igamma": lambda x: lax.igamma(2.0, x),
    "igammac": lambda x: lax.igammac(2.0, x),
    "regularized_incomplete_beta": lambda x: lax.betainc(2.0, 3.0, x),
    "broadcast_in_dim": lambda x: jnp.broadcast_to(x[:, None, :1], (3, 2, 5, 4)),
    "reshape": lambda x: lax.reshape(x, (3, 2, 1, 8), (0, 2, 1)),
    "transpose": lambda x: x.transpose(0, 2, 1),
    "squeeze": lambda x: x[:, 1],
    "rev": lambda x: x[:, ::-1],
    "concatenate": lambda x: jnp.concatenate([x, x[:, :1] ** 2], 1),
    "tile": lambda x: lax.tile(x, (1, 2, 1)),
    "stack": lambda x: lax.stack([x, x * x], 1),
    "unstack": lambda x: lax.unstack(x, 1)[2],
    "slice": lambda x: lax.slice(x, (0, 1, 0), (3, 4, 4), (1, 2, 1)),
    "split": lambda x: lax.split(x, [1, 3], 2)[1],
    "pad": lambda x: lax.pad(x, 0.5, [(0, 0, 0), (1, -1, 0), (-1, 2, 1)]),
    "gather": lambda x: jnp.take_along_axis(
        x, np.array([[3, 9], [0, 0], [1, 2]])[..., None], 1, fill_value=0.5
    ),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (0, 1, 7), (3, 2, 2)),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, x[:, :2, 1:] ** 2, (0, 1, 7)),
    "scatter": write("set"),
    "scatter-add": write("add"),
    "scatter-sub": write("subtract"),
    "scatter-max": write("max"),
    "scatter-min": write("min"),
    "scatter-mul": lambda x: x.at[:, AT[:2]].multiply(x[:, 2:], unique_indices=True),
    "device_put": jax.device_put,
    "optimization_barrier": lax.optimization_barrier,
    **{f"reduce_{n}": lambda x, n=n: getattr(jnp, n)(x, 1) for n in ("sum", "max", "min", "prod")},
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, [1]),
    **{
        name: lambda x, name=name: getattr(lax, name)(x, 1, reverse=name == "cumprod")
        for name in "cumsum cummax cummin cumprod cumlogsumexp".split()
    },
    "sort": lambda x: jnp.sort(x, 1),
    "top_k": lambda x: lax.top_k(x, 4)[0],
    "approx_top_k": lambda x: lax.approx_max_k(x, 2)[0],
    "fft": lambda x: parts(jnp.fft.rfft(x)),
    "reduce_window_sum": pool(0.0, lax.add),
    "reduce_window_max": pool(-np.inf, lax.max),
    "reduce_window_min": pool(np.inf, lax.min),
    "select_and_gather_add": lambda x: jax.jvp(pool(-np.inf, lax.max), [x], [x * x])[1],
    "select_and_scatter_add": pooled_cotangent,
    "dot_general": lambda x: jnp.einsum("aij,akj->aik", x, x * x),
    "conv_general_dilated": lambda x: lax.conv(x, np.ones((2, 4, 2), x.dtype), (2,), "SAME"),
    "lu": lambda x: linalg.lu(definite(x))[0],
    "cholesky": lambda x: linalg.cholesky(definite(x)),
    "triangular_solve": lambda x: linalg.triangular_solve(definite(x), x, left_side=True),
    "qr": lambda x: linalg.qr(definite(x), full_matrices=False)[1],
    "tridiagonal_solve": lambda x: linalg.tridiagonal_solve(
        x[:, 0].at[:, 0].set(0), x[:, 1] + 3, x[:, 2].at[:, -1].set(0), x
    ),
    "eig": lambda x: jnp.linalg.eigvals(definite(x)).real,
    "eigh": lambda x: jnp.linalg.eigvalsh(definite(x)),
    "svd": lambda x: jnp.linalg.svd(definite(x), compute_uv=False),
    "jit": jax.jit(lambda x: jnp.sin(x).cumsum(1)),
    "remat2": jax.checkpoint(lambda x: jnp.sin(x).cumsum(1)),
    "scan": lambda x: lax.scan(lambda c, y: (jnp.sin(c * y),) * 2, x[:, 0], x.swapaxes(0, 1))[
        1
    ].swapaxes(0, 1),
    "while": lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ x), (0, x))[
        1
    ],
    "cond": lambda x: lax.cond(True, jnp.sin, lambda x: x.mT, x),
    "custom_jvp_call": custom(jax.custom_jvp),
    "custom_vjp_call": custom(jax.custom_vjp),
    "custom_linear_solve": lambda x: jnp.linalg.solve(definite(x), x),
}

# JAX has no reverse mode for these, or makes them only while it lowers or for several devices.
# The sharding tests run those of the last kind.
WITHOUT_EXAMPLES = set(
    "igamma_grad_a random_gamma_grad nextafter select_and_scatter geqrf geqp3 ormqr "
    "householder_product hessenberg tridiagonal cholesky_update symmetric_product schur "
    "stage call closed_call eval_jaxpr composite xla_metadata_call call_hi_primitive "
    "reshard sharding_constraint layout_constraint relayout with_memory_space_constraint "
    "shard_map zeta reduce_window custom_vmap_call".split()
)


def example(name):
    """One that works entry by entry needs no line above."""
    if name in EXAMPLES:
        return EXAMPLES[name]
    assert traits.PRIMITIVES[name].layout is Layout.ENTRYWISE, f"{name} needs an example"
    count = {"fma": 3, "fmuladd": 3}.get(name, 1)
    count += name in "add sub mul div rem max min pow atan2 atan2pi".split()
    return lambda x: getattr(lax, name)(*[x, 1.1 - x * x, x][:count])


def has_derivative(name, row):
    is_known = row is not traits.OPAQUE and not row.is_collective
    is_here = (
        name in EXAMPLES
        and name != "polynomial"
        or name in vars(lax)
        or row.layout is not Layout.ENTRYWISE
    )
    return is_known and is_here and row.calculus is not Calculus.CONSTANT


NAMES = sorted(
    name
    for name, row in traits.PRIMITIVES.items()
    if has_derivative(name, row) and name not in WITHOUT_EXAMPLES
)


def equations(name):
    """The example's equations of that primitive."""
    jaxpr = walker.splice(
        jax.make_jaxpr(example(name))(jnp.ones(SHAPE)), lambda e: e.primitive.name == "jit" != name
    )
    return jaxpr, [
        eqn for eqn in jaxpr.eqns if traits.primitive_traits(eqn) is traits.PRIMITIVES[name]
    ]
