"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

from jax import lax

import prim


def case(rng, op, x, weight, stride=1, padding=1, dilation=1, groups=1, **more):
    rank, last = len(x) - 2, more.get("data_format") == "NHWC"

    def plain(x, w, b):
        y = lax.conv_general_dilated(
            x,
            w,
            (stride,) * rank,
            [(padding, padding)] * rank,
            rhs_dilation=(dilation,) * rank,
            dimension_numbers=("NHWC", "OIHW", "NHWC") if last else None,
            feature_group_count=groups,
        )
        return y + (b if last else b.reshape(-1, *[1] * rank))

    ours = partial(op, stride=stride, padding=padding, dilation=dilation, groups=groups, **more)
    return ours, plain, draw(rng, x, weight, weight[:1])


def draw(rng, *shapes):
    return tuple(rng.normal(size=shape).astype("float32") / 4 for shape in shapes)


def transposed(x, w, b):
    numbers = ("NCHW", "OIHW", "NCHW")
    y = lax.conv_transpose(x, w, (2, 2), [(2, 2)] * 2, None, numbers, transpose_kernel=True)
    return y + b[:, None, None]


def cases(rng):
    conv2d, images = partial(case, rng, prim.conv2d), (8, 16, 16, 16)
    return {
        "conv1d": case(rng, prim.conv1d, (8, 16, 256), (32, 16, 5)),
        "conv2d": conv2d(images, (32, 16, 3, 3)),
        "conv2d, strided, NHWC": conv2d(images, (32, 16, 4, 4), stride=2, data_format="NHWC"),
        "conv2d, dilated, in groups": conv2d(images, (32, 4, 3, 3), dilation=2, groups=4),
        "conv2d, depthwise": conv2d(images, (16, 1, 3, 3), groups=16),
        "conv3d": case(rng, prim.conv3d, (4, 8, 8, 8, 8), (8, 8, 3, 3, 3)),
        "conv2d_transpose": (
            partial(prim.conv2d_transpose, stride=2, padding=1),
            transposed,
            draw(rng, (8, 32, 8, 8), (32, 16, 4, 4), (16,)),
        ),
    }
