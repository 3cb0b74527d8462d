"""Shapes, grids, rolls and padding, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from affine import assert_affine, cubed_derivatives, numbers
from hypothesis import given
from hypothesis import strategies as st

import prim

shapes = st.lists(st.integers(0, 3), max_size=3)
NUMPY_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}

# name -> (ours, NumPy's, the shapes of their arguments)
CASES = {
    "reshape": (lambda x: prim.reshape(x, [0, -1]), lambda x: x.reshape(2, 6), (2, 3, 2)),
    "full": (lambda v: prim.full([2, 3], v), lambda v: np.full((2, 3), v), ()),
    "flatten": (lambda x: prim.flatten(x, -3, 1), lambda x: x.reshape(6, 2), (2, 3, 2)),
    "flatten 0-d": (prim.flatten, np.ravel, ()),
    "flatten empty": (lambda x: prim.flatten(x, 1), lambda x: x.reshape(2, 0), (2, 0, 3)),
    "squeeze all": (prim.squeeze, np.squeeze, (1, 2, 1)),
    "squeeze spares long axes": (
        lambda x: prim.squeeze(x, [1, -1]),
        lambda x: x[..., 0],
        (1, 2, 1),
    ),
    "unsqueeze in turn": (lambda x: prim.unsqueeze(x, [1, 0]), lambda x: x[None, :, None], (2, 3)),
    "expand": (
        lambda x: prim.expand(x, [2, -1, 2]),
        lambda x: np.broadcast_to(x, (2, 3, 2)),
        (3, 1),
    ),
    "expand to empty": (
        lambda x: prim.expand(x, [0, 2]),
        lambda x: np.broadcast_to(x, (0, 2)),
        (2,),
    ),
    "concat": (
        lambda *x: prim.concat(x, -1),
        lambda *x: np.concatenate(x, -1),
        (2, 1),
        (2, 0),
        (2, 3),
    ),
    "concat a constant": (lambda x: prim.concat([[7.0], x]), lambda x: np.append(7, x), (2,)),
    "stack": (lambda *x: prim.stack(x, -2), lambda *x: np.stack(x, -2), (2, 3), (2, 3)),
    "stack a number": (lambda x: prim.stack([x, 2.0]), lambda x: np.stack([x, 2]), ()),
    "split evenly": (lambda x: prim.split(x, 2, -1), lambda x: np.split(x, 2, -1), (2, 4)),
    "split, one part used": (lambda x: prim.split(x, [1, -1, 1])[1], lambda x: x[1:3], (4, 2)),
    "unbind": (lambda x: prim.unbind(x, -1), lambda x: list(x.T), (2, 3)),
    "unstack, one part used": (lambda x: prim.unstack(x, 1, 3)[2], lambda x: x[:, 2], (2, 3)),
    "roll flat": (lambda x: prim.roll(x, -8), lambda x: np.roll(x, -8), (2, 3)),
    "roll": (lambda x: prim.roll(x, [1, 2], [0, -1]), lambda x: np.roll(x, (1, 2), (0, 1)), (2, 3)),
    "roll empty": (lambda x: prim.roll(x, 1, 0), lambda x: x, (0, 3)),
    "flip": (lambda x: prim.flip(x, -1), lambda x: x[:, ::-1], (2, 3)),
    "flip nothing": (lambda x: prim.flip(x, []), lambda x: x, (2, 3)),
    "meshgrid": (prim.meshgrid, lambda *x: np.meshgrid(*x, indexing="ij"), (2,), (), (3,)),
    "meshgrid of a list": (lambda *x: prim.meshgrid(x, indexing="xy"), np.meshgrid, (2,), (3,)),
    "meshgrid, one grid used": (
        lambda x: prim.meshgrid([1.0, 2.0], x)[1],
        lambda x: np.stack([x, x]),
        (3,),
    ),
    "reduce_as": (prim.reduce_as, lambda x, _: x.sum((0, 2))[:, None], (2, 3, 2), (3, 1)),
    "full_like": (prim.full_like, np.full_like, (2, 3), ()),
    "assign": (prim.assign, np.copy, (2,)),
    "pad with a value": (
        lambda x, v: prim.pad(x, [1, 0, 0, 2], value=v),
        lambda x, v: np.pad(x, [(1, 0), (0, 2)], constant_values=v),
        (2, 3),
        (),
    ),
    "pad only the value": (
        lambda v: prim.pad([1.0], [1, 2], value=v),
        lambda v: np.array([v, 1, v, v]),
        (),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_rules_match_numpy(name):
    ours, reference, *sizes = CASES[name]
    assert_affine(ours, reference, *(numbers(*shape, seed=i) for i, shape in enumerate(sizes)))


@given(shapes, st.data())
def test_transpose_matches_numpy(shape, data):
    axes = data.draw(st.permutations(range(len(shape))))
    perm = [axis - len(shape) * data.draw(st.booleans()) for axis in axes]
    assert_affine(lambda x: prim.transpose(x, perm), lambda x: x.transpose(perm), numbers(*shape))


@given(shapes, shapes)
def test_tile_matches_numpy(shape, times):
    assert_affine(lambda x: prim.tile(x, times), lambda x: np.tile(x, times), numbers(*shape))


@pytest.mark.parametrize(
    ("mode", "left", "right"),
    [(mode, *pair) for mode in NUMPY_MODES for pair in [(2, 1), (-1, 2)]]
    + [("circular", 7, 6), ("replicate", 5, 0)],
)
def test_pad_modes_match_numpy(mode, left, right):
    def reference(x):
        padded = np.pad(x, [(0, 0), (0, 1), (max(left, 0), right)], NUMPY_MODES[mode])
        return padded[..., max(-left, 0) :]

    assert_affine(lambda x: prim.pad(x, [left, right, 0, 1], mode), reference, numbers(1, 2, 3))


@pytest.mark.parametrize(
    ("pad", "options", "shape"),
    [
        ([1, 0], {}, (1, 1, 1, 2)),
        ([1, 0], {"data_format": "NHWC"}, (1, 1, 1, 2)),
        ([1, 0, 2, 0], {}, (1, 1, 3, 2)),
        ([1, 0, 2, 0], {"data_format": "NHWC"}, (1, 3, 2, 1)),
        ([1, 0, 2, 0, 3, 0, 4, 0], {}, (2, 3, 4, 5)),
        ([1, 0, 2, 0, 3, 0, 4, 0], {"pad_from_left_axis": False}, (5, 4, 3, 2)),
    ],
)
def test_pad_reads_its_list_as_paddle_does(pad, options, shape):
    assert jax.eval_shape(lambda x: prim.pad(x, pad, **options), numbers(1, 1, 1, 1)).shape == shape


def test_sums_of_half_precision_copies_do_not_stall():
    def copies(x):
        many = [prim.tile(x, [1024]), prim.expand(x, [1024]), prim.pad(x, [1023, 0], "circular")]
        return prim.concat([*many, prim.pad(x, [0, 1023], "replicate")]).astype(float).sum()

    assert jax.jit(jax.grad(copies))(jnp.ones(1, jnp.bfloat16)) == 4096


def test_cast_gives_each_derivative_its_own_dtype():
    x = jnp.array([1.5, -2.5], jnp.float16)
    out, tangent = jax.jvp(lambda x: prim.cast(x, "float32"), (x,), (x,))
    assert out.dtype == tangent.dtype == np.float32
    assert jax.grad(lambda x: prim.cast(x, "float32").sum())(x).dtype == np.float16
    assert jax.grad(lambda t: t * prim.cast(t, "int32"))(2.5) == 2


@pytest.mark.filterwarnings("error")
def test_cast_takes_the_real_part():
    assert jax.value_and_grad(lambda z: prim.cast(z * 1j, "float32"))(1 + 2j) == (-2, 1j)
    assert prim.cast(2j, bool)


def test_concat_promotes_and_each_part_keeps_its_gradient_dtype():
    parts = [jnp.ones(2, jnp.float16), jnp.ones(1, jnp.float32)]
    grads = jax.grad(lambda parts: prim.concat([*parts, jnp.arange(2)]).sum())(parts)
    assert [grad.dtype for grad in grads] == [np.float16, np.float32]


def test_ops_with_no_derivative():
    np.testing.assert_array_equal(prim.eye(2, 3), np.eye(2, 3))
    assert prim.eye(2, dtype="int32").dtype == np.int32
    assert jax.grad(lambda x: x.sum() * prim.numel(x))(jnp.ones(3))[0] == 3
    assert prim.full_like([1, 2], 1.7).tolist() == [1, 1]
    assert prim.reduce_as([[True], [True]], [0]).tolist() == [2]


def test_a_batch_size_may_be_symbolic():
    def f(x):
        x = prim.flip(prim.roll(prim.tile(x, [2, 1]), 1, 1), 0)
        x = prim.pad(prim.concat(prim.split(x, [1, -1], 1)), [1, 1], "replicate")
        x = prim.transpose(prim.stack(prim.unbind(x, 1)), [1, 0])
        return prim.flatten(prim.squeeze(prim.expand(prim.unsqueeze(x, 0), [1, -1, -1]), 0))

    both, x = jax.jit(cubed_derivatives(f)), numbers(3, 2)
    exported = jax.export.export(both)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), x.dtype)
    )
    np.testing.assert_allclose(exported.call(x), both(x))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("transpose", ([0, 0],), "Name each of its axes once"),
        ("flatten", (1, 0), "comes after stop_axis"),
        ("squeeze", (2,), "axis is 2"),
        ("unsqueeze", (4,), "axis is 4"),
        ("expand", ([2, 4],), "does not broadcast"),
        ("expand", ([-1, 2, 3],), "does not broadcast"),
        ("tile", ([-1],), "0 or more"),
        ("split", (2, 1), "does not divide"),
        ("split", ([-1, -1],), "sizes with that sum"),
        ("unstack", (0, 3), "num is 3"),
        ("concat", (), "must be a list"),
        ("roll", ([1, 1],), "one shift for each axis"),
        ("flip", ([1, -1],), "repeats an axis"),
        ("pad", ([1],), "two numbers for each axis"),
        ("pad", ([1, 1], "edge"), "Choose from"),
        ("pad", ([3, 0], "reflect"), "To reflect"),
        ("pad", ([-2, -2],), "Remove no more"),
        ("reduce_as", (np.ones(2),), "target has shape"),
        ("full_like", (np.ones(2),), "Give a scalar"),
        ("meshgrid", (), "Flatten each"),
    ],
)
def test_errors_name_the_op_and_the_remedy(name, args, message):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        getattr(prim, name)(numbers(2, 3), *args)


@pytest.mark.parametrize("join", [prim.concat, prim.stack])
def test_joining_needs_matching_arrays(join):
    with pytest.raises(ValueError, match="empty list"):
        join([])
    with pytest.raises(ValueError, match=r"shapes \[\(2, 3\), \(2, 2\)\]"):
        join([numbers(2, 3), numbers(2, 2)])
