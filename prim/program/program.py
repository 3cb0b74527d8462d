"""A Program is a view of a jaxpr, with names for its inputs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from prim.core import jaxprs, templates, walker
from prim.core.compat import Settings
from prim.core.signature import listing, parameter_names
from prim.core.templates import Template
from prim.program import graph
from prim.program.inputs import Inputs, is_input
from prim.program.listing import listed
from prim.rewriting.structure import name_of

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class Program:
    """A traced function. Make one with `prim.make_program`; call it, print it or export it.

    Attributes:
        name: the name of the function it was made from.
        jaxpr: the jaxpr that it is a view of.
    """

    def __init__(
        self, name: str, inputs: Inputs, jaxpr: ClosedJaxpr, outputs: Template, settings: Settings
    ) -> None:
        self.name = self.__name__ = name
        self.jaxpr, self._inputs, self._outputs, self._settings = jaxpr, inputs, outputs, settings

    @classmethod
    def _trace(
        cls,
        name: str,
        inputs: Inputs,
        avals: Sequence[Any],
        f: Callable[..., Any],
        settings: Settings,
    ) -> "Program":
        """From a function of the flat inputs."""
        outputs = []

        def flat(*xs: Any) -> list[Any]:
            arrays: list[Any] = []
            outputs.append(templates.split(f(*xs), arrays))
            return arrays

        with settings.entered():
            jaxpr = jaxprs.trace(flat, avals).jaxpr
        return cls(name, inputs, jaxpr, outputs[0], settings)

    @property
    def op_names(self) -> list[str]:
        """Its ops, rules and JAX primitives, in order. A loop's body follows the loop."""
        return list(map(name_of, walker.equations(self.jaxpr, only_control_flow=True)))

    @property
    def inputs(self) -> dict[str, Any]:
        """The shape and dtype of each input, by name."""
        return self._inputs.unflatten(map(_described, self.jaxpr.in_avals))

    @property
    def outputs(self) -> Any:
        """The shapes and dtypes of what it returns."""
        return templates.fill(self._outputs, map(_described, self.jaxpr.out_avals))

    def _run(self, *xs: Any) -> Any:
        return templates.fill(
            self._outputs, map(jax.numpy.asarray, jaxprs.evaluate(self.jaxpr, xs))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        xs = self._inputs.flatten(self.name, self.jaxpr.in_avals, args, kwargs)
        if all(jax.numpy.shape(x) == aval.shape for x, aval in zip(xs, self.jaxpr.in_avals)):
            return self._run(*xs)
        return self._for_any_size.call(*xs)

    @cached_property
    def _for_any_size(self) -> jax.export.Exported:
        with self._settings.entered():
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
        shapes = self._inputs.unflatten(map(_described, self.jaxpr.in_avals), keep_fixed=False)
        with self._settings.entered():
            return jax.export.export(jax.jit(function), platforms=platforms)(*shapes.values())

    def _output_names(self) -> list[str]:
        places = templates.fill(self._outputs, range(len(self.jaxpr.outvars)), keep_static=False)
        return ["out" + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(places)]

    def __repr__(self) -> str:
        return listed(
            self.name,
            self.jaxpr,
            self._inputs.names,
            lambda names: templates.fill(self._outputs, names),
        )

    def _repr_svg_(self) -> str | None:
        return graph.drawn(self.jaxpr, self._inputs.names, self._output_names())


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
    names = f._inputs.parameters if isinstance(f, Program) else parameter_names(f, len(args))
    inputs = Inputs(dict(zip(names, args)))
    leaves = [leaf for leaf in jax.tree.leaves(args) if is_input(leaf)]
    name = getattr(f, "__name__", "program").replace("<lambda>", "program")
    run = lambda *xs: f(*inputs.unflatten(xs).values())
    return Program._trace(name, inputs, leaves, run, Settings.current())


def checked(function: str, p: Any) -> Program:
    if not isinstance(p, Program):
        raise TypeError(
            f"{function}: p is a {type(p).__name__}, not a Program. "
            "Make one with prim.make_program."
        )
    return p
