"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import numpy as np

import prim


def cases(rng):
    x = rng.normal(size=(4096, 64)).astype("float32")
    value = rng.normal(size=(8192, 64)).astype("float32")
    index = rng.integers(0, 4096, 8192)
    return {
        "index_select": (prim.index_select, lambda x, i: x[i], (x, index)),
        "index_add": (
            lambda x, i, v: prim.index_add(x, i, 0, v),
            lambda x, i, v: x.at[i].add(v),
            (x, index, value),
        ),
        "index_put": (
            lambda x, i, v: prim.index_put(x, (i,), v),
            lambda x, i, v: x.at[i].set(v),
            (x, index, value),
        ),
        "getitem": (lambda x: prim.getitem(x, np.s_[1::2, :-3]), lambda x: x[1::2, :-3], (value,)),
        "setitem": (
            lambda x, v: prim.setitem(x, np.s_[100:4196], v),
            lambda x, v: x.at[100:4196].set(v),
            (value, x),
        ),
    }
