"""Reading and writing by index arrays and masks, and taking regular parts of arrays."""

import jax.numpy as jnp
import numpy as np

import prim


def cases(rng):
    x, y = rng.normal(size=(2, 4096, 64)).astype("float32")
    square = x.reshape(512, 512)
    rows, columns = rng.integers(0, 4096, 4096), rng.integers(0, 64, (4096, 64))
    points = np.stack([rng.integers(0, 4096, 10**5), rng.integers(0, 64, 10**5)], -1)
    amounts, mask, lines = y.ravel()[: 10**5], y > 0, np.arange(4096)[:, None]
    take = lambda x, i: jnp.take_along_axis(x, i, 1)

    def put(reduce, method):
        return (
            lambda x, i, v: prim.put_along_axis(x, i, v, 1, reduce),
            lambda x, i, v: getattr(x.at[lines, i], method)(v),
            (x, columns, y),
        )

    return {
        "where": (prim.where, jnp.where, (mask, x, y)),
        "masked_fill": (
            lambda x, m: prim.masked_fill(x, m, 2.0),
            lambda x, m: jnp.where(m, 2.0, x),
            (x, mask),
        ),
        "masked_select": (lambda x: prim.masked_select(x, mask), lambda x: x[mask], (x,)),
        "gather": (prim.gather, lambda x, i: x[i], (x, rows)),
        "gather_nd": (prim.gather_nd, lambda x, p: x[p[:, 0], p[:, 1]], (x, points)),
        "take_along_axis": (lambda x, i: prim.take_along_axis(x, i, 1), take, (x, columns)),
        "index_sample": (prim.index_sample, take, (x, columns)),
        "embedding": (prim.embedding, lambda i, w: w[i], (rows.reshape(64, 64), x)),
        "scatter": (prim.scatter, lambda x, i, v: x.at[i].set(v), (x, rows, y)),
        "scatter_nd_add": (
            prim.scatter_nd_add,
            lambda x, p, v: x.at[p[:, 0], p[:, 1]].add(v),
            (x, points, amounts),
        ),
        "scatter_nd": (
            lambda p, v: prim.scatter_nd(p, v, x.shape),
            lambda p, v: jnp.zeros(x.shape, v.dtype).at[p[:, 0], p[:, 1]].add(v),
            (points, amounts),
        ),
        "index_fill": (
            lambda x, i: prim.index_fill(x, i, 0, 2.0),
            lambda x, i: x.at[i].set(2.0),
            (x, rows[:1024]),
        ),
        "put_along_axis": put("assign", "set"),
        "put_along_axis_add": put("add", "add"),
        "put_along_axis_amax": put("amax", "max"),
        "slice": (lambda x: prim.slice(x, [0, 1], [5, 1], [-5, 60]), lambda x: x[5:-5, 1:60], (x,)),
        "strided_slice": (
            lambda x: prim.strided_slice(x, [0], [1], [4096], [2]),
            lambda x: x[1::2],
            (x,),
        ),
        "repeat_interleave": (
            lambda x: prim.repeat_interleave(x, 3, 0),
            lambda x: jnp.repeat(x, 3, 0),
            (x,),
        ),
        "diag": (prim.diag, jnp.diag, (square[0],)),
        "diagonal": (prim.diagonal, jnp.diagonal, (square,)),
        "tril": (prim.tril, jnp.tril, (square,)),
        "triu": (prim.triu, jnp.triu, (square,)),
    }
