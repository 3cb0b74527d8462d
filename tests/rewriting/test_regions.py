"""A NaN is made on one side of control flow, and discarded on the other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import forward
from uncompiled import uncompiled

import prim

KEEP = np.array([True, False, True])
START = np.array([4.0, -1.0, 9.0])


def once(f, reverse=False):
    return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1, reverse=reverse)[0]


def closed_over(f):
    return lambda x: lax.scan(lambda c, _: (c, f(x)), 0.0, length=2)[1].mean(0)


AROUND = {
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.zeros_like, x),
    "carry": once,
    "sequence": lambda f: lambda x: lax.map(f, x[None])[0],
    "constant": closed_over,
    "nested": lambda f: jax.checkpoint(once(lambda x: lax.cond(x[0] < 0, jnp.sin, f, x), True)),
}
DISCARDS = {
    "where": lambda y: jnp.where(KEEP, y, 0),
    "own value": lambda y: jnp.where(y > 0, y, 0),
    "index": lambda y: y[np.array([0, 2, 2])] * np.array([1, 0.5, 0.5]),
}


def first_two(f, t=0.0):
    g = jax.grad(prim.rewrite(f))
    return uncompiled(lambda t: [g(t), jax.grad(g)(t), forward(g)(t), prim.derivative(f, 2)(t)])(t)


def roots(*points):
    """What `first_two` gives for the sum of the roots of these points, each moved by t."""
    x = np.array(points)
    return [np.sum(x**-0.5) / 2, *[-np.sum(x**-1.5) / 4] * 3]


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("inside", ["the NaN", "the discard"])
@pytest.mark.sweep(4)
def test_either_may_be_inside(name, inside):
    def f(t):
        make, discards = jnp.sqrt, DISCARDS.values()
        if inside == "the NaN":
            make = AROUND[name](make)
        else:
            discards = map(AROUND[name], discards)
        return sum(discard(make(START + t)).sum() for discard in discards) / len(DISCARDS)

    np.testing.assert_allclose(first_two(f), roots(4, 9), rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_at_the_end_of_a_sequence(reverse):
    turned = lambda x: x[::-1] if reverse else x

    def f(t):
        step = lambda total, x: (total + jnp.sqrt(x + t),) * 2
        totals = lax.scan(step, 0.0, turned(np.array([4, 9, np.nan])), reverse=reverse)[1]
        return jnp.where(turned(np.array([False, True, False])), totals, 0).sum()

    np.testing.assert_allclose(first_two(f), roots(4, 9), rtol=1e-5)


def test_entries_that_move_about_in_the_carry():
    def f(t):
        step = lambda x, _: (jnp.roll(x, 1).at[0].set(jnp.sqrt(x[-1])), None)
        return lax.scan(step, START + t, length=3)[0][::2].sum()

    np.testing.assert_allclose(first_two(f), roots(4, 9), rtol=1e-5)


def test_a_constant_mask_from_outside_the_loop():
    def f(t):
        mask = 1 - jnp.eye(2)
        step = lambda total, x: (total + (mask * jnp.sqrt(x)).sum(), None)
        return lax.scan(step, 0.0, np.array([[[0, 4.0], [9, 0]]]) + t)[0]

    np.testing.assert_allclose(first_two(f), roots(4, 9), rtol=1e-5)


def test_a_nan_that_the_carry_takes_on_to_a_kept_step_stays():
    def f(t):
        totals = lax.scan(lambda c, x: (c + jnp.sqrt(x + t),) * 2, 0.0, np.array([0, 4.0]))[1]
        return totals[1]

    assert not np.isfinite(first_two(f)).any()


def test_side_effects_happen_once():
    seen = []

    def step(total, x):
        jax.debug.callback(seen.append, x)
        return (total + jnp.sqrt(x),) * 2

    jax.grad(prim.rewrite(lambda xs: lax.scan(step, 0.0, xs)[1][0]))(jnp.ones(2))
    jax.effects_barrier()
    assert len(seen) == 2


def test_nan_padding_in_a_loop_of_bounded_activations():
    def f(t, xs):
        return lax.scan(lambda h, x: (jnp.tanh(t * h + t * x),) * 2, 0.0, xs)[1][:2].sum()

    got = jax.grad(prim.rewrite(f))(0.5, np.float32([1, 2, np.nan]))
    np.testing.assert_allclose(got, jax.grad(f)(0.5, np.float32([1, 2])), rtol=1e-6)


def test_a_loop_whose_last_state_is_read_carries_no_masks():
    def last(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(w @ h + x),) * 2, xs[0], xs)[1][-1, 0]

    args = jnp.eye(2), jnp.ones((3, 2))
    assert "bool" not in str(jax.make_jaxpr(jax.grad(prim.rewrite(last)))(*args))


def test_a_nan_from_before_the_loop_does_not_reach_its_parameters():
    def f(t):
        ys = lax.map(lambda y: y * (1 + t) ** 2, jnp.sqrt(START))
        return jnp.where(KEEP, ys, 0).sum()

    np.testing.assert_allclose(first_two(f), 2 * (2 + 3), rtol=1e-6)


@pytest.mark.parametrize("activation", [jnp.sin, jnp.exp])  # masks cross the loop only for exp
@pytest.mark.parametrize("probe", [0, 1], ids=["old state", "new state"])
@pytest.mark.sweep(3)
def test_a_carry_that_only_the_next_step_reads(activation, probe):
    def f(w):
        def step(h, _):
            new = activation(-w * h[::-1])
            return new, (h, new)[probe][0]

        return lax.scan(step, jnp.array([1.0, 2.0]), length=4)[1].sum()

    expected = [jax.grad(f)(0.7), *[jax.grad(jax.grad(f))(0.7)] * 3]
    np.testing.assert_allclose(first_two(f, 0.7), expected, rtol=1e-4)
