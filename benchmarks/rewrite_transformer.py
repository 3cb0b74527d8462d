"""A small Flax transformer under prim.rewrite, beside plain JAX.

    python benchmarks/rewrite_transformer.py

It needs the "test" extra, for Flax. The first call is timed in fresh processes.
"""

import statistics
import subprocess
import sys
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import linen
from timing import compiled, interleaved, machine

import prim

VOCABULARY, WIDTH, LENGTH, BATCH = 256, 64, 64, 8


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens: Any) -> Any:
        h = linen.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(2):
            h += linen.SelfAttention(4)(linen.LayerNorm()(h), mask=linen.make_causal_mask(tokens))
            h += linen.Dense(WIDTH)(linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(h))))
        return linen.Dense(VOCABULARY)(linen.LayerNorm()(h))


def loss(params: Any, tokens: Any) -> Any:
    logits = Transformer().apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def step(kind: str, version: str) -> Any:
    grad = jax.grad(prim.rewrite(loss) if version == "prim" else loss)
    product = lambda params, tokens: jax.jvp(lambda p: grad(p, tokens), (params,), (params,))[1]
    return grad if kind == "gradient" else product


def main() -> None:
    rng, versions = np.random.default_rng(0), ("prim", "plain")
    tokens = rng.integers(0, VOCABULARY, (BATCH, LENGTH + 1))
    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), tokens[:, :-1])
    args = jax.device_put(
        (jax.tree.map(lambda s: np.float32(rng.normal(size=s.shape) / 8), shapes), tokens)
    )
    if sys.argv[1:]:
        print(compiled(step(*sys.argv[1:]), *args)[1])
        return
    print(machine())
    for kind in ("gradient", "Hessian-vector product"):
        times = interleaved({v: partial(jax.jit(step(kind, v)), *args) for v in versions}, 31, 0.05)
        run = lambda v, kind=kind: float(
            subprocess.check_output([sys.executable, __file__, kind, v])
        )
        first = statistics.median(run("prim") / run("plain") for _ in range(9))
        ratio = times["prim"] / times["plain"]
        print(f"{kind}: step {1e3 * times['prim']:.1f} ms ({ratio:.2f}x), first call {first:.2f}x")


if __name__ == "__main__":
    main()
