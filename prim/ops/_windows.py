"""Where the windows of a convolution or a pooling lie, from Paddle's arguments."""

from typing import Any, NamedTuple

from prim.ops._arguments import Shape, integers

Padding = tuple[tuple[int, int], ...]  # before and after, for each spatial axis

_FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


class Layout(NamedTuple):
    """The axes of a batch of images. The batch is axis 0."""

    channel: int
    spatial: Shape

    def sizes(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.spatial)

    def on_all_axes(self, values: Any, other: Any) -> tuple[Any, ...]:
        """A value for each spatial axis, with `other` for the batch and the channels."""
        return (other, other, *values) if self.channel == 1 else (other, *values, other)


def layout_of(op: str, shape: Shape, data_format: Any, rank: int) -> Layout:
    first, last = _FORMATS[rank]
    if data_format not in (first, last):
        raise ValueError(f"{op}: data_format is {data_format!r}. Use {first!r} or {last!r}.")
    if len(shape) != rank + 2:
        raise ValueError(
            f"{op}: x has shape {shape}, but data_format is {data_format!r}. "
            f"Give it {rank + 2} axes, with the batch first."
        )
    start = 2 if data_format == first else 1
    return Layout(1 if data_format == first else rank + 1, tuple(range(start, start + rank)))


def per_axis(op: str, name: str, value: Any, rank: int, lowest: int = 1) -> Shape:
    """A whole number for each spatial axis. One alone stands for all."""
    values = integers(op, name, value)
    values = values * rank if len(values) == 1 else values
    if len(values) != rank or any(v < lowest for v in values):
        raise ValueError(
            f"{op}: {name} is {value!r}. Give one integer of at least {lowest}, "
            f"or one for each of the {rank} spatial axes."
        )
    return values


def is_named(padding: Any, name: str) -> bool:
    return isinstance(padding, str) and padding.upper() == name


def padding_of(
    op: str, padding: Any, layout: Layout, sizes: Shape, window: Shape, stride: Shape
) -> Padding:
    rank = len(sizes)
    if is_named(padding, "SAME"):
        totals = [max((-n) % s + k - s, 0) for n, k, s in zip(sizes, window, stride)]
        return tuple((total // 2, total - total // 2) for total in totals)
    flat = (0,) if is_named(padding, "VALID") else _flat_padding(op, padding, layout)
    if len(flat) not in (1, rank, 2 * rank) or min(flat) < 0:
        raise ValueError(
            f"{op}: padding is {padding!r}. Give 'SAME', 'VALID', or amounts of at least 0: one, "
            f"one for each of the {rank} spatial axes, two for each, or a pair for each axis of x, "
            "with (0, 0) for the batch and the channels."
        )
    flat = tuple(amount for amount in flat for _ in range(2 * rank // len(flat)))
    return tuple(zip(flat[::2], flat[1::2]))


def _flat_padding(op: str, padding: Any, layout: Layout) -> Shape:
    """The amounts in order, or none if they are in no known form."""
    if isinstance(padding, str):
        return ()
    if not hasattr(padding, "__iter__") or not any(hasattr(p, "__iter__") for p in padding):
        return integers(op, "padding", padding)
    pairs = tuple(integers(op, "padding", pair) for pair in padding)
    if len(pairs) == len(layout.spatial) + 2 and pairs[0] == pairs[layout.channel] == (0, 0):
        pairs = tuple(pairs[axis] for axis in layout.spatial)
    return sum(pairs, ()) if [len(p) for p in pairs] == [2] * len(layout.spatial) else ()


def window_counts(
    op: str, sizes: Shape, window: Shape, stride: Shape, padding: Padding, ceil_mode: bool = False
) -> Shape:
    """How many windows fit along each axis. With `ceil_mode` the last may overhang."""
    padded = tuple(n + low + high for n, (low, high) in zip(sizes, padding))
    counts = tuple(
        (n - k + (s - 1 if ceil_mode else 0)) // s + 1 for n, k, s in zip(padded, window, stride)
    )
    if any(count < 1 for count in counts):
        raise ValueError(
            f"{op}: the kernel spans {window}, but the padded image has size {padded}. "
            "Use a smaller kernel or more padding."
        )
    return counts
