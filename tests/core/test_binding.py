"""Which rule runs when, what it is given, and what is kept for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import forward, repeat

import prim


def planted(with_double_grad=True):
    """x ** 2, with rules that no differentiation of the body could give."""

    @prim.op
    def square(x):
        return x * x

    @square.grad
    def square_grad(x, out_grad):
        return 3 * x * out_grad

    if with_double_grad:

        @square.double_grad
        def square_double_grad(x, out_grad, grad_x_grad):
            return 7 * x * out_grad * grad_x_grad, 3 * x * grad_x_grad

    return square


SAME_FUNCTION = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.exp, x),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x])).mean(),
}


@pytest.mark.parametrize("wrapper", SAME_FUNCTION)
def test_each_order_comes_from_its_own_rule(wrapper):
    f = SAME_FUNCTION[wrapper](planted())
    orders = [
        jax.grad(f),
        forward(f),
        jax.grad(jax.grad(f)),
        jax.hessian(f),
        repeat(jax.grad, f, 3),
    ]
    assert jax.jit(lambda x: [g(x) for g in orders])(2.0) == [6, 6, 14, 14, 7]


def test_without_a_double_grad_rule_the_grad_rule_is_differentiated():
    assert jax.grad(jax.grad(planted(with_double_grad=False)))(2.0) == 3


def test_the_rule_runs_as_the_backward_pass_of_a_custom_vjp(monkeypatch):
    defvjp, ran = jax.custom_vjp.defvjp, []

    def spy(self, fwd, bwd, **kwargs):
        defvjp(self, fwd, lambda *args: ran.append(True) or bwd(*args), **kwargs)

    monkeypatch.setattr(jax.custom_vjp, "defvjp", spy)
    assert jax.grad(planted())(2.0) == 6 and len(ran) == 1


def test_a_shared_operand_gets_its_gradient_from_the_rule_under_vmap():
    times = prim.op(lambda w, x: w * x)
    times.grad(lambda w, x, out_grad: (5 * out_grad * x, out_grad * w))
    assert jax.grad(lambda w: jax.vmap(times, (None, 0))(w, jnp.arange(4.0)).sum())(1.0) == 30


def test_a_rule_declared_after_the_first_call_is_used():
    square = planted(with_double_grad=False)
    assert jax.grad(jax.grad(square))(2.0) == 3
    square.double_grad(lambda x, out_grad, grad_x_grad: (9 * out_grad * grad_x_grad, None))
    assert jax.grad(jax.grad(square))(2.0) == 9


def saved_shapes(f, *args):
    return sorted(leaf.shape for leaf in jax.tree.leaves(jax.vjp(f, *args)[1]) if leaf.ndim)


@pytest.mark.parametrize("wrapper", [lambda f: f, jax.jit])
def test_only_what_a_rule_names_is_kept(wrapper):
    x, index = jnp.ones((50, 7)), jnp.array([1, 2, 3])
    assert saved_shapes(wrapper(lambda x: prim.index_select(x + 1, index)), x) in ([], [(3,)])
    assert saved_shapes(wrapper(lambda x: prim.increment(prim.scale(x, 2.0))), x) == []
    assert saved_shapes(wrapper(lambda x: prim.exp(x + 1)), x) == [(50, 7)]
    y = jnp.ones((7, 2))
    assert (50, 7) not in saved_shapes(wrapper(lambda x: prim.matmul(x + 1, y)), x)


def test_a_double_grad_rule_may_name_what_the_grad_rule_does_not():
    exp = prim.op(lambda x: jnp.exp(x))
    exp.grad(lambda out, out_grad: out * out_grad)
    exp.double_grad(
        lambda x, out_grad, grad_x_grad: (out_grad * grad_x_grad, jnp.exp(x) * grad_x_grad)
    )
    for transform in (jax.grad, forward):
        np.testing.assert_allclose(repeat(transform, exp, 3)(1.0), np.e, rtol=1e-6)


def test_absent_cotangents_arrive_as_none():
    seen = []

    @prim.op
    def pair(x, y):
        return {"product": x * y, "sum": x + y, "label": "static"}

    @pair.grad
    def pair_grad(x, y, out_grad):
        seen.append(out_grad["sum"])
        return out_grad["product"] * y, out_grad["product"] * x

    @pair.double_grad
    def pair_double_grad(x, y, out_grad, grad_x_grad, grad_y_grad):
        seen.append(grad_y_grad)
        return None, grad_x_grad * out_grad["product"], None

    assert pair(1.0, 2.0)["label"] == "static"
    first = jax.grad(lambda x, y: pair(x, y)["product"], (0, 1))
    assert jax.grad(lambda y: first(2.0, y)[0])(3.0) == 1
    assert seen == [None, None]


def test_a_gradient_nobody_asked_for_is_not_computed():
    power = prim.op(lambda x, y: x**y)
    power.grad(
        lambda x, y, out, out_grad: (out_grad * y * x ** (y - 1), out_grad * out * jnp.log(x))
    )
    with jax.debug_nans(True), jax.disable_jit():
        assert jax.grad(power)(-2.0, 2.0) == -4


def test_an_input_outside_wrt_may_be_traced_and_is_constant():
    weigh = prim.op(lambda x, w: x * w, wrt="x")
    weigh.grad(lambda w, out_grad: out_grad * w)
    assert jax.jit(jax.grad(weigh, (0, 1)))(2.0, 3.0) == (3, 0)


def test_cotangents_take_their_inputs_shape_and_dtype():
    x, y = jnp.ones(3, jnp.bfloat16), jnp.full((2, 1), 2 + 1j)
    grad = jax.grad(lambda x: prim.multiply(x, y).real.sum())(x)
    assert grad.dtype == jnp.bfloat16 and grad.tolist() == [4, 4, 4]


def test_attributes_tell_1_from_1_point_0():
    constant = prim.op(lambda x, value: jnp.full_like(x, value, type(value)), attrs="value")
    assert [constant(0, value).dtype for value in (1, 1.0, True)] == ["int32", "float32", "bool"]


def test_rules_keep_the_matmul_precision_of_the_call():
    def f(x):
        with jax.default_matmul_precision("highest"):
            return prim.sum(prim.matmul(x, x))

    text = jax.jit(jax.hessian(f)).lower(jnp.ones((2, 2))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def on_host(f, *xs):
    like = jax.ShapeDtypeStruct(xs[0].shape, xs[0].dtype)
    return jax.pure_callback(f, like, *xs, vmap_method="broadcast_all")


def test_a_callback_rule_needs_a_double_grad_rule_for_forward_mode():
    sine = prim.op(lambda x: on_host(np.sin, x))
    slope = lambda x, g: on_host(lambda x, g: np.cos(x) * g, x, g)
    sine.grad(lambda x, out_grad: slope(x, out_grad))
    np.testing.assert_allclose(jax.grad(sine)(1.0), np.cos(1), rtol=1e-6)
    with pytest.raises(prim.RuleError, match="forward mode.*double-grad rule"):
        forward(sine)(1.0)

    @sine.double_grad
    def sine_double_grad(x, out_grad, grad_x_grad):
        bend = on_host(lambda x, g, h: -np.sin(x) * g * h, x, out_grad, grad_x_grad)
        return bend, slope(x, grad_x_grad)

    np.testing.assert_allclose(forward(sine)(1.0), np.cos(1), rtol=1e-6)
    hessian = jax.hessian(lambda x: sine(x) ** 2)(1.0)
    np.testing.assert_allclose(hessian, 2 * np.cos(2), rtol=1e-5)


def test_forward_mode_of_a_rule_that_guards_a_zero_cotangent():
    sine = prim.op(lambda x: jnp.sin(x))
    sine.grad(lambda x, out_grad: jnp.where(out_grad == 0, 0, out_grad * jnp.cos(x)))
    np.testing.assert_allclose([forward(sine)(2.0), prim.derivative(sine)(2.0)], np.cos(2), 1e-6)
