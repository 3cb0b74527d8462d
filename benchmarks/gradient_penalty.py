"""A training step of a small convolutional critic with a gradient penalty, beside plain JAX.

    python benchmarks/gradient_penalty.py

The loss is WGAN-GP's, so a step differentiates the critic twice. One critic shrinks its images
with strides, and the other by pooling. A ratio below 1 means that prim is faster.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import compiled, interleaved, machine

import prim

BATCH, SIDE, CHANNELS = 16, 32, (3, 16, 32, 64)
KERNELS = {"strided": 4, "pooled": 3}


def _conv2d(x: Any, weight: Any, bias: Any, stride: int, padding: int) -> Any:
    y = lax.conv_general_dilated(x, weight, (stride, stride), [(padding, padding)] * 2)
    return y + bias[:, None, None]


def _pool(x: Any, start: float, combine: Any, side: int) -> Any:
    return lax.reduce_window(x, start, combine, (1, 1, side, side), (1, 1, side, side), "VALID")


PLAIN = SimpleNamespace(
    conv2d=_conv2d,
    leaky_relu=jax.nn.leaky_relu,
    max_pool2d=lambda x, side: _pool(x, -np.inf, lax.max, side),
    avg_pool2d=lambda x, side: _pool(x, 0.0, lax.add, side) / side**2,
    matmul=jnp.matmul,
)


def critic(ops: Any, kind: str, params: Any, x: Any) -> Any:
    for depth, (weight, bias) in enumerate(params["layers"]):
        x = ops.leaky_relu(ops.conv2d(x, weight, bias, 2 if kind == "strided" else 1, 1), 0.2)
        if kind == "pooled":
            x = (ops.avg_pool2d if depth else ops.max_pool2d)(x, 2)
    return ops.matmul(x.reshape(len(x), -1), params["head"])


def step(ops: Any, kind: str, params: Any, real: Any, fake: Any, mix: Any) -> Any:
    def loss(params: Any) -> Any:
        score = partial(critic, ops, kind, params)
        slopes = jax.grad(lambda x: score(x).sum())(mix * real + (1 - mix) * fake)
        penalty = (jnp.sqrt((slopes**2).sum((1, 2, 3))) - 1) ** 2
        return (score(fake) - score(real) + 10 * penalty).mean()

    return jax.tree.map(lambda p, grad: p - 1e-3 * grad, params, jax.grad(loss)(params))


def arguments(kind: str) -> Any:
    rng, side = np.random.default_rng(0), KERNELS[kind]
    draw = lambda fan_in, *shape: np.float32(rng.normal(size=shape) / fan_in**0.5)
    layers = [
        (draw(c * side**2, filters, c, side, side), draw(100, filters))
        for c, filters in zip(CHANNELS, CHANNELS[1:])
    ]
    features = CHANNELS[-1] * (SIDE >> len(layers)) ** 2
    real, fake = draw(1, 2, BATCH, CHANNELS[0], SIDE, SIDE)
    mix = np.float32(rng.uniform(size=(BATCH, 1, 1, 1)))
    return jax.device_put(({"layers": layers, "head": draw(features, features)}, real, fake, mix))


def main() -> None:
    print(machine())
    for kind in KERNELS:
        args, versions = arguments(kind), {"prim": prim, "plain": PLAIN}
        steps = {v: compiled(partial(step, ops, kind), *args)[0] for v, ops in versions.items()}
        for ours, plain in zip(*(jax.tree.leaves(f(*args)) for f in steps.values())):
            np.testing.assert_allclose(ours, plain, atol=1e-5)
        times = interleaved({v: partial(f, *args) for v, f in steps.items()}, 31, 0.05)
        flops = {v: f.cost_analysis()["flops"] for v, f in steps.items()}
        print(
            f"{kind}: step {1e3 * times['prim']:.1f} ms ({times['prim'] / times['plain']:.2f}x), "
            f"flops {flops['prim'] / flops['plain']:.2f}x"
        )


if __name__ == "__main__":
    main()
