"""A valid call of each public function of JAX, found by introspection.

A parameter gets its argument by its name, or else gets the first float arrays that trace. The
functions that this does not reach are spelled out, or are skipped for a stated reason.
"""

import functools
import importlib
import inspect
import itertools
import pkgutil
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple, get_origin

import jax
import jax.numpy as jnp
import jax.scipy
import numpy as np
from jax import lax
from uncompiled import uncompiled


class Call(NamedTuple):
    """A function of arrays, and arrays that it takes."""

    function: Callable
    arrays: list


MODULES = "jax.numpy jax.numpy.linalg jax.numpy.fft jax.lax jax.lax.linalg jax.nn".split()
MODULES += [module.name for module in pkgutil.walk_packages(jax.scipy.__path__, "jax.scipy.")]

FUNCTIONS = {
    f"{module}.{name}": f
    for module in MODULES
    for name, f in sorted(vars(importlib.import_module(module)).items())
    if callable(f) and not (inspect.isclass(f) or get_origin(f) or name.startswith("_"))
}

# By the last part of the name.
SKIPPED = {
    "it takes no array and no function": "isdtype broadcast_shapes can_cast promote_types "
    "issubdtype get_printoptions set_printoptions printoptions DotDimensionNumbers create_token "
    "after_all padtype_to_pads conv_dimension_numbers conv_general_permutations conv_shape_tuple "
    "conv_general_shape_tuple conv_transpose_shape_tuple reduce_window_shape_tuple "
    "get_scaled_dot_general_config nd_loop",
    "it gives no array": "result_type dtype array_repr array_str einsum_path dce_sink",
    "it reads or writes outside the program": "frombuffer fromfile fromiter fromstring from_dlpack "
    "load save savez",
    "its results are not defined": "empty empty_like rng_uniform",
    "its shape depends on values, so it cannot be traced": "trim_zeros",
    "it needs a mesh, as in tests/test_sharding.py": "with_sharding_constraint pcast pbroadcast "
    "psend precv ragged_all_to_all psum_scatter_start",
    "it runs only on an accelerator": "scaled_matmul scaled_dot_general dot_general_ext",
}
if jax.__version_info__ < (0, 11):
    SKIPPED["JAX's own jit(hessian(exp1)) raises, as its rule leaks a tracer"] = "exp1 expn"
REASONS = {name: reason for reason, names in SKIPPED.items() for name in names.split()}

AT = np.int32([2, 0, 2])
MASK = np.array([True, False, True])
BY_NAME = {
    name: value
    for names, value in {
        "axis dimension start_dimension axis1 source start_index": 0,
        "axis2 destination shift kth indices_or_sections deg order index": 1,
        "k pad_width repeats rank slice_size limit_index": 2,
        "N M n size num_classes permutation_size": 3,
        "exponent_bits": 11,
        "mantissa_bits": 40,
        "axes dimensions": (0,),
        "reps sizes": (2,),
        "shape new_shape new_sizes dims": (3,),
        "dtype new_dtype": np.float64,
        "index_dtype": np.int32,
        "indices ind obj which pivots": AT,
        "condition pred mask": MASK,
        "padding": "SAME",
        "window_strides strides": (1,),
        "dimension_numbers": (((0,), (0,)), ((), ())),
        "permutation": (0,),
        "func1d func pyfunc": lambda x: jnp.sin(x) * x,
        "inplace": False,
    }.items()
    for name in names.split()
}
SEQUENCES = {"arrays", "tup", "operands", "coeffs", "keys"}

# Optional parameters. A call draws some, and keeps those that it traces with.
OPTIONS = {
    "axis": [0, -1],
    "keepdims": [True],
    "mode": ["same", "full", "wrap", "clip", "edge", "reflect", "nearest", "fill"],
    "reverse": [True],
    "descending": [True],
    "lower": [True, False],
    "ord": [1, 3, np.inf],
    "k": [1, -1],
    "ddof": [1],
    "side": ["right"],
    "full_matrices": [False],
    "approximate": [False],
    "where": [MASK],
    "scale": [1.5],
}

ROWS = lax.ScatterDimensionNumbers((), (0,), (0,))
GATHER = lax.GatherDimensionNumbers((), (0,), (0,))
V, M, IMAGE, KERNEL = (3,), (3, 3), (1, 1, 4), (1, 1, 2)
IN_STEP = {"window_strides": (1,), "padding": [(1, 0)]}


def _halved(x):
    """It never ends for a negative x."""
    return lax.while_loop(lambda v: v.sum() < 4, lambda v: v * (1.5 + v * v / 9), x)


def _newton(g, x):
    return lax.fori_loop(0, 12, lambda _, x: x - g(x) / jax.jvp(g, (x,), (x * 0 + 1,))[1], x)


def _named(f, **options):
    return lambda x: jax.vmap(lambda x: x * f(x, "i", **options), axis_name="i")(x)


def _symmetric(a):
    return a + a.T


def _iterative(f):
    return lambda a, b: f(lambda v: _symmetric(a) @ v, b, tol=1e-13)[0], M, V


# The function of arrays that calls f, and those arrays or their shapes.
SPELLED = {
    "apply_over_axes": lambda f: (lambda a: f(jnp.prod, a, (0,)), M),
    "arange": lambda f: (lambda x: x * f(3.0), V),
    "choose": lambda f: (lambda at, a, b: f(at, [a, b, a * b], mode="clip"), AT, V, V),
    "clip": lambda f: (f, V, V, np.float64(0.7)),
    "delete": lambda f: (lambda a: f(a, 1), V),
    "einsum": lambda f: (lambda a, b: f("ij,j,i->i", a, b, b), M, V),
    "fromfunction": lambda f: (lambda x: f(lambda i: x[0] * i + x[1] ** 2, (3,)), V),
    "frompyfunc": lambda f: (f(lambda a, b: a * b + a, 2, 1).accumulate, V),
    "vectorize": lambda f: (f(jnp.dot, signature="(n),(n)->()"), M, V),
    "gradient": lambda f: (f, M),
    "ix_": lambda f: (lambda a, at: a[f(at, at)], M, AT),
    "mask_indices": lambda f: (lambda a: a[f(3, jnp.triu, size=6)], M),
    "piecewise": lambda f: (lambda x: f(x, [x < 0.5], [jnp.sin, jnp.square]), V),
    "ravel_multi_index": lambda f: (lambda at: f((at, at[::-1]), (3, 3), mode="clip"), AT),
    "jax.numpy.select": lambda f: (lambda a, b: f([a > 0.5, b > 0.5], [a * b, b]), V, V),
    "where": lambda f: (f, MASK, V, V),
    "roots": lambda f: (lambda p: f(p, strip_zeros=False), V),
    "tensorinv": lambda f: (lambda a: f(a, 1), M),
    "multi_dot": lambda f: (lambda a, b: f([a, a, b]), M, V),
    "bitcast_convert_type": lambda f: (lambda x: f(f(x, np.int64), np.float64) * x, V),
    "broadcast_in_dim": lambda f: (lambda x: f(x, (3, 2), (0,)), V),
    "composite": lambda f: (f(lambda x: jnp.sin(x) * x[::-1], "my.product"), V),
    "integer_pow": lambda f: (lambda x: f(x, -3), V),
    "jax.lax.pad": lambda f: (lambda x, y: f(x, y, [(-1, 2, 1)]), V, ()),
    "jax.lax.split": lambda f: (lambda x: f(x, (1, 2)), V),
    "jax.lax.squeeze": lambda f: (lambda x: f(x, (0,)), (1, 3)),
    "ragged_dot": lambda f: (f, (3, 2), (2, 2, 2), np.int32([1, 2])),
    "ragged_dot_general": lambda f: (
        lambda a, b, sizes: f(
            a, b, sizes, lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
        ),
        *[(3, 2), (2, 2, 2), np.int32([1, 2])],
    ),
    "scaled_dot": lambda f: (f, M, M),
    "reduce": lambda f: (lambda x: f(x, 0.0, lambda a, b: a + b + a * b, (0,)), M),
    "reduce_window": lambda f: (lambda x: f(x, -np.inf, lax.max, (2,), (1,), "SAME"), V),
    "rng_bit_generator": lambda f: (
        lambda key, x: x * (f(key, (3,))[1] % 7),
        *[np.uint32([1, 2, 3, 4]), V],
    ),
    "select_n": lambda f: (f, AT, V, V, V),
    "dynamic_slice": lambda f: (lambda x, i: f(x, (i,), (2,)), V, np.int32(2)),
    "dynamic_update_slice": lambda f: (lambda x, y, i: f(x, y, (i,)), V, (2,), np.int32(2)),
    "gather": lambda f: (lambda x, at: f(x, at[:, None], GATHER, (1,), mode="clip"), V, AT),
    "index_take": lambda f: (lambda x, at: f(x, (at,), (0,)), M, AT),
    **dict.fromkeys(
        "scatter scatter_add scatter_max scatter_min scatter_mul scatter_sub".split(),
        lambda f: (
            lambda x, at, y: f(x, at[:, None], y, ROWS, unique_indices=True),
            *[V, AT[:2], (2,)],
        ),
    ),
    "scatter_apply": lambda f: (
        lambda x, at: f(x, at[:, None], jnp.sin, ROWS, update_shape=(2,)),
        *[V, AT[:2]],
    ),
    "slice": lambda f: (lambda x: f(x, (0, 1), (3, 3), (2, 1)), M),
    "block_slice": lambda f: (lambda x: f(x, (2,), (1,)), (4,)),
    "block_update": lambda f: (lambda x, y: f(x, y, (1,)), (4,), (2,)),
    **dict.fromkeys(
        ["conv", "conv_general_dilated"],
        lambda f: (lambda x, k: f(x, k, (2,), "SAME"), IMAGE, KERNEL),
    ),
    "conv_transpose": lambda f: (lambda x, k: f(x, k, (2,), "SAME"), (1, 3, 1), (2, 1, 1)),
    "conv_with_general_padding": lambda f: (
        lambda x, k: f(x, k, **IN_STEP, lhs_dilation=(2,), rhs_dilation=(2,)),
        *[IMAGE, KERNEL],
    ),
    "conv_general_dilated_local": lambda f: (
        lambda x, k: f(x, k, **IN_STEP, filter_shape=(2,)),
        *[IMAGE, (1, 2, 4)],
    ),
    "conv_general_dilated_patches": lambda f: (lambda x: f(x, (2,), **IN_STEP), IMAGE),
    "associative_scan": lambda f: (lambda x: f(lambda a, b: a + b + a * b, x), V),
    "jax.lax.cond": lambda f: (lambda x: f(x[0] > 0, _halved, jnp.sin, x), V),
    "switch": lambda f: (lambda i, x: f(i, [jnp.sin, jnp.flip, jnp.cumprod], x), np.int32(2), V),
    "while_loop": lambda f: (_halved, V),
    "fori_loop": lambda f: (
        lambda x: f(0, 3, lambda i, total: total + x[i] ** 2 * x[i - 1] + 2 * i, 0.0),
        V,
    ),
    "map": lambda f: (lambda x, y: f(lambda row: row * y[::-1], x, batch_size=2), M, V),
    "scan": lambda f: (lambda c, xs: f(lambda c, x: (jnp.sin(c) * x, c + x), c, xs), V, M),
    "platform_dependent": lambda f: (lambda x: f(x, cpu=jnp.cumprod, default=jnp.sin), V),
    "custom_linear_solve": lambda f: (
        lambda a, b: f(
            lambda v: _symmetric(a) @ v,
            b,
            lambda _, b: jnp.linalg.solve(_symmetric(a), b),
            symmetric=True,
        ),
        *[M, V],
    ),
    "custom_root": lambda f: (
        lambda a: f(lambda x: x**3 + x - a, a * 0 + 1, _newton, lambda g, y: y / g(y * 0 + 1)),
        V,
    ),
    "jax.lax.fft": lambda f: (lambda x: f(x, lax.FftType.RFFT, (3,)), V),
    **dict.fromkeys("psum pmean pmax pmin".split(), lambda f: (_named(f), V)),
    "all_gather": lambda f: (_named(f), V),
    "psum_scatter": lambda f: (_named(f), M),
    "all_to_all": lambda f: (_named(f, split_axis=0, concat_axis=0), M),
    "pswapaxes": lambda f: (_named(f, axis=0), M),
    "ppermute": lambda f: (_named(f, perm=[(0, 1), (1, 2), (2, 0)]), V),
    "pshuffle": lambda f: (_named(f, perm=[1, 2, 0]), V),
    **dict.fromkeys(["axis_index", "axis_size"], lambda f: (_named(lambda _, name: f(name)), V)),
    **dict.fromkeys(["jax.lax.real", "jax.lax.imag"], lambda f: (lambda a, b: f(a + 1j * b), V, V)),
    "sort_key_val": lambda f: (f, V, V),
    "iv": lambda f: (lambda x: f(1, x), V),
    "glu": lambda f: (f, (4,)),
    "dot_product_attention": lambda f: (functools.partial(f, is_causal=True), *[(3, 1, 2)] * 3),
    "cho_solve": lambda f: (lambda a, b: f((a, True), b), M, V),
    "lu_solve": lambda f: (lambda a, b: f(jax.scipy.linalg.lu_factor(a), b), M, V),
    "eigh_tridiagonal": lambda f: (lambda d, e: f(d, e, eigvals_only=True), V, (2,)),
    "leslie": lambda f: (f, V, (2,)),
    "hadamard": lambda f: (lambda x: f(2) @ x, (2,)),
    "tridiagonal_solve": lambda f: (lambda a, b, c, x: f(a, b + 2, c, x), V, V, V, (3, 1)),
    "map_coordinates": lambda f: (lambda a, at: f(a, [2 * at], 1), V, V),
    "minimize": lambda f: (
        lambda a: f(lambda x: ((x - a) ** 2 + x**4).sum(), a, method="BFGS").x,
        (2,),
    ),
    **dict.fromkeys(["stft", "welch"], lambda f: (lambda x: f(x, nperseg=4), (6,))),
    "csd": lambda f: (lambda x, y: f(x, y, nperseg=4), (6,), (6,)),
    **dict.fromkeys(["cg", "gmres", "bicgstab"], _iterative),
    "expn": lambda f: (lambda x: f(2, x), V),
    "bessel_jn": lambda f: (lambda x: f(x + 2, v=2, n_iter=20), V),
    "sph_harm_y": lambda f: (lambda a, b: f(AT, AT // 2, a, b, n_max=2), V, V),
    "multigammaln": lambda f: (lambda a: f(a + 1, 2), V),
    "zeta": lambda f: (lambda x, q: f(x + 1, q), V, V),
    "jax.scipy.stats.dirichlet.pdf": lambda f: (lambda x, a: f(x / 3, a), (2,), V),
    "jax.scipy.stats.dirichlet.logpdf": lambda f: (lambda x, a: f(x / 3, a), (2,), V),
    **dict.fromkeys(
        [f"jax.scipy.stats.multinomial.{name}" for name in ("pmf", "logpmf")],
        lambda f: (lambda k, p: f(k, k.sum(), p), AT, V),
    ),
}


def seeded(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def _floats(rng, shape):
    """Between 0 and 1. A square matrix is near a positive definite one."""
    x = rng.uniform(0.15, 0.85, shape)
    return (x + x.T) / 8 + np.eye(3) * [0.9, 0.7, 0.5] if shape == M else x


def traces(function, arrays):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            outs = jax.tree.leaves(jax.eval_shape(lambda *xs: function(*xs), *arrays))
        return bool(outs) and all(out.dtype.name != "complex32" for out in outs)  # XLA lacks it
    except Exception:
        return False


def _with(f, values, options):
    """f on these arguments, as a function of the arrays among them."""
    leaves, tree = jax.tree.flatten(values, is_leaf=lambda x: isinstance(x, tuple))
    places = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray)]

    def function(*arrays):
        given = dict(zip(places, arrays))
        return f(*tree.unflatten(given.get(i, x) for i, x in enumerate(leaves)), **options)

    return Call(function, [leaves[i] for i in places])


def _arguments(names, rng):
    """Lists of arguments to try."""
    for kind, by_name in itertools.product([float, np.int32, np.uint8, bool], [BY_NAME, {}]):
        free = [name for name in names if name not in by_name]
        ranks = itertools.product([V, M, ()], repeat=len(free)) if kind is float else []
        for shapes in [*([s] * len(free) for s in (V, M, (), (2, 2, 2))), *ranks]:
            shapes = iter(shapes)

            def value(name, shapes=shapes, kind=kind, by_name=by_name):
                if name in by_name:
                    return by_name[name]
                shape = next(shapes)
                draw = lambda: np.asarray(_floats(rng, shape) * (1 if kind is float else 4), kind)
                return [draw(), draw()] if name in SEQUENCES else draw()

            yield list(map(value, names))


def _is_finite(call):

    outs = jax.tree.leaves(
        uncompiled(lambda *xs: jax.tree.map(jnp.asarray, call.function(*xs)))(*call.arrays)
    )
    return all(np.isfinite(out).all() for out in outs)


def spelling_of(name):
    """A call that traces, or None if none is found. It needs float64."""
    f, rng = FUNCTIONS[name], seeded(name)
    if spelled := SPELLED.get(name) or SPELLED.get(name.rpartition(".")[2]):
        function, *arrays = spelled(f)
        arrays = [np.asarray(_floats(rng, x) if isinstance(x, tuple) else x) for x in arrays]
        return Call(function, arrays) if traces(function, arrays) else None
    parameters = inspect.signature(f).parameters
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    names = [p.name for p in needed if p.kind not in (p.VAR_POSITIONAL, p.KEYWORD_ONLY)]
    names = ["x"] * f.nin if isinstance(f, jnp.ufunc) else names or ["x", "y"]
    keywords = {p.name: BY_NAME.get(p.name) for p in needed if p.kind == p.KEYWORD_ONLY}
    keywords |= {k: BY_NAME[k] for k in ("size", "inplace") if k in parameters and k not in names}
    keywords |= {"length": 3} if "length" in parameters else {}
    values = next((v for v in _arguments(names, rng) if traces(*_with(f, v, keywords))), None)
    if values is None:
        return None
    for key in sorted(OPTIONS.keys() & parameters.keys() - {*names, *keywords}):
        tries = ({key: OPTIONS[key][i]} for i in rng.permutation(len(OPTIONS[key])))
        if rng.random() < 0.6:
            keywords |= next((o for o in tries if traces(*_with(f, values, keywords | o))), {})
    return _with(f, values, keywords)


@functools.cache
def call_of(name):
    """That call, moved into the function's domain if its results are not finite."""
    call = spelling_of(name)
    assert call, f"Spell out {name} in public_api.py, or skip it there with a reason."
    function, arrays = call
    for shifts in itertools.islice(itertools.product([0, 1, -1], repeat=len(arrays)), 27):
        moved = [x + s if x.dtype == float else x for x, s in zip(arrays, shifts)]
        if _is_finite(moved := Call(function, list(map(np.asarray, moved)))):
            return moved
    return call


NAMES = [name for name in FUNCTIONS if name.rpartition(".")[2] not in REASONS]
