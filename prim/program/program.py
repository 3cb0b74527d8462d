"""A Program is a view of a jaxpr, with names for its inputs."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from prim.core import templates
from prim.core.errors import listing
from prim.core.signature import parameter_names
from prim.core.templates import Template
from prim.graph import jaxprs, tracing, walker
from prim.graph.bodies import CONTROL
from prim.graph.compat import Settings
from prim.graph.equations import name_of
from prim.graph.types import Jaxpr
from prim.program import graph
from prim.program.inputs import Inputs, is_input
from prim.program.listing import listed

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class Frame(NamedTuple):
    """What a Program knows beside its jaxpr."""

    inputs: Inputs
    outputs: Template
    settings: Settings

    @property
    def output_places(self) -> Any:
        """The outputs' pytree, with the places of its arrays as leaves."""
        return templates.fill(self.outputs, itertools.count(), keep_static=False)

    @property
    def output_names(self) -> list[str]:
        paths = jax.tree.leaves_with_path(self.output_places)
        return ["out" + jax.tree_util.keystr(path) for path, _ in paths]


class Program:
    """A traced function. Make one with `prim.make_program`; call it, print it or export it.

    Attributes:
        name: the name of the function it was made from.
        jaxpr: the jaxpr that it is a view of.
    """

    def __init__(self, name: str, jaxpr: Jaxpr, frame: Frame) -> None:
        self.name = self.__name__ = name
        self.jaxpr, self._frame = jaxpr, frame

    @property
    def op_names(self) -> list[str]:
        """Its ops, rules and JAX primitives, in order. A loop's body follows the loop."""
        return list(map(name_of, walker.equations(self.jaxpr, CONTROL)))

    @property
    def inputs(self) -> dict[str, Any]:
        """The shape and dtype of each input, by name."""
        return self._frame.inputs.unflatten(map(_described, self.jaxpr.in_avals))

    @property
    def outputs(self) -> Any:
        """The shapes and dtypes of what it returns."""
        return templates.fill(self._frame.outputs, map(_described, self.jaxpr.out_avals))

    def _run(self, *xs: Any) -> Any:
        return templates.fill(
            self._frame.outputs, map(jnp.asarray, jaxprs.evaluate(self.jaxpr, xs))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        xs = self._frame.inputs.flatten(self.name, self.jaxpr.in_avals, args, kwargs)
        if all(jnp.shape(x) == aval.shape for x, aval in zip(xs, self.jaxpr.in_avals)):
            return self._run(*xs)
        return self._for_any_size.call(*xs)

    @cached_property
    def _for_any_size(self) -> jax.export.Exported:
        with self._frame.settings.entered():
            return jax.export.export(jax.jit(self._run))(*map(_described, self.jaxpr.in_avals))

    def export(self, platforms: Sequence[str] = ("cpu", "cuda", "tpu")) -> jax.export.Exported:
        """The program in JAX's own format, which runs without prim.

        For a batch of any size, make the program from shapes by `jax.export.symbolic_shape`.
        """
        platforms = (platforms,) if isinstance(platforms, str) else tuple(platforms)
        if not platforms or not set(platforms) <= set(_PLATFORMS):
            raise ValueError(
                f"export: platforms is {platforms}. Choose from: {listing(_PLATFORMS)}."
            )
        function = lambda *args: self._run(*jax.tree.leaves(args))
        function.__name__ = self.name
        shapes = self._frame.inputs.unflatten(
            map(_described, self.jaxpr.in_avals), keep_fixed=False
        )
        with self._frame.settings.entered():
            return jax.export.export(jax.jit(function), platforms=platforms)(*shapes.values())

    def __repr__(self) -> str:
        result = partial(templates.fill, self._frame.outputs)
        return listed(self.name, self.jaxpr, self._frame.inputs.names, result)

    def _repr_svg_(self) -> str | None:
        return graph.drawn(self.jaxpr, self._frame.inputs.names, self._frame.output_names)


def _described(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def make_program(f: Callable[..., Any], *args: Any) -> Program:
    """Trace f into a Program, whose inputs take f's parameter names. Nothing is run.

    Args:
        args: arrays, `jax.ShapeDtypeStruct`s, or pytrees of them.

    >>> import jax.numpy as jnp, prim
    >>> prim.make_program(lambda x: prim.sum(prim.tanh(x)), jnp.ones(3)).op_names
    ['tanh', 'sum']
    """
    if not callable(f):
        raise TypeError(f"make_program: f must be a function, but is {f!r}.")
    names = f._frame.inputs.parameters if isinstance(f, Program) else parameter_names(f, len(args))
    inputs = Inputs(dict(zip(names, args)))
    leaves = [leaf for leaf in jax.tree.leaves(args) if is_input(leaf)]
    name = getattr(f, "__name__", "program").replace("<lambda>", "program")
    run = lambda *xs: f(*inputs.unflatten(xs).values())
    try:
        return traced_program(name, inputs, leaves, run, Settings.current())
    except Exception as error:
        if any(type(arg) is tuple and all(type(n) is int for n in arg) for arg in args):
            error.add_note("make_program: for a shape, give jax.ShapeDtypeStruct(shape, dtype).")
        raise


def traced_program(
    name: str, inputs: Inputs, avals: Sequence[Any], f: Callable[..., Any], settings: Settings
) -> Program:
    """From a function of the flat inputs."""
    outputs = []

    def flat(*xs: Any) -> list[Any]:
        arrays: list[Any] = []
        outputs.append(templates.split(f(*xs), arrays))
        return arrays

    with settings.entered():
        jaxpr = tracing.trace(flat, avals).jaxpr
    return Program(name, jaxpr, Frame(inputs, outputs[0], settings))


def frame_of(function: str, p: Any) -> Frame:
    """For one of the public functions, whose argument p has to be a Program."""
    if not isinstance(p, Program):
        raise TypeError(
            f"{function}: p is a {type(p).__name__}, not a Program. "
            "Make one with prim.make_program."
        )
    return p._frame
