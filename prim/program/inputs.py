"""A program's inputs, and the names that choose among them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import templates
from prim.core.errors import describe, listing
from prim.core.signature import as_array
from prim.graph.values import merge, selected

Path = tuple[str, ...]


def is_input(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct) or templates.is_dynamic(leaf)


def _path(name: str) -> Path:
    """`params['w'][0]`, `params.w.0` and `params/w/0` are the same path."""
    return tuple(part for part in re.split(r"[\[\]'\"./]+", name) if part)


class Inputs:
    """The named pytrees that a program takes. Their leaves that are not arrays are fixed."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.parameters = list(arguments)
        self.tree: Any
        paths, self.tree = jax.tree.flatten_with_path(list(arguments.values()))
        self.mask = [is_input(leaf) for _, leaf in paths]
        self.fixed = [None if is_input(leaf) else leaf for _, leaf in paths]
        names = [self.parameters[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in paths]
        self.names = selected(names, self.mask)
        self._places: dict[Path, Any] = {}  # each subtree, with the places of its arrays as leaves
        places = self.unflatten(range(len(self.names)), keep_fixed=False)
        for name, subtree in places.items():
            self._index(_path(name), subtree)

    def _index(self, path: Path, subtree: Any) -> None:
        self._places[path] = subtree
        children, _ = jax.tree.flatten_with_path(subtree, is_leaf=lambda node: node is not subtree)
        for key, child in children:
            if key:
                self._index(path + _path(jax.tree_util.keystr(key)), child)

    def unflatten(self, arrays: Iterable[Any], keep_fixed: bool = True) -> dict[str, Any]:
        fixed = self.fixed if keep_fixed else [None] * len(self.fixed)
        leaves = merge(arrays, self.mask, fixed)
        return dict(zip(self.parameters, jax.tree.unflatten(self.tree, leaves)))

    def select(self, function: str, argument: str, names: Any) -> dict[str, Any]:
        """For each name, that part of the inputs, with the places of its arrays as leaves."""
        names = [names] if isinstance(names, str) else list(names or ())
        for name in names:
            if not isinstance(name, str) or _path(name) not in self._places:
                valid = listing(dict.fromkeys([*self.parameters, *self.names]))
                raise ValueError(
                    f"{function}: {argument} names {describe(name)}, which is not an input. "
                    f"Choose from: {valid}."
                )
        return {name: self._places[_path(name)] for name in names}

    def flatten(
        self, program: str, avals: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Any]:
        """The arrays of a call, checked against the types that the program was made for."""
        takes = f"It takes: {listing(f'{n}: {describe(a)}' for n, a in zip(self.names, avals))}."
        rest = self.parameters[len(args) :]
        if len(args) > len(self.parameters) or set(kwargs) != set(rest):
            given = len(args) + len(kwargs)
            raise TypeError(
                f"{program}: got {given} argument(s) for {listing(self.parameters)}. {takes}"
            )
        try:
            leaves = self.tree.flatten_up_to([*args, *map(kwargs.get, rest)])
        except ValueError as error:
            raise TypeError(
                f"{program}: an argument has another structure ({error}). {takes}"
            ) from None
        for leaf, is_array, fixed in zip(leaves, self.mask, self.fixed):
            if not is_array and leaf is not fixed and (is_input(leaf) or leaf != fixed):
                raise ValueError(
                    f"{program}: it was made for {fixed!r}, but got {describe(leaf)}. "
                    "Make it again."
                )
        arrays = map(as_array, selected(leaves, self.mask))
        return [_fitted(program, takes, *item) for item in zip(self.names, arrays, avals)]


def _fitted(program: str, takes: str, name: str, x: Any, aval: Any) -> Any:
    if not is_input(x):
        raise TypeError(f"{program}: {name} is {x!r}, not an array. {takes}")
    given = jax.typeof(x)
    sizes_fit = all(
        jax.export.is_symbolic_dim(m) or m == n for m, n in zip(aval.shape, given.shape)
    )
    if given.ndim != aval.ndim or not sizes_fit:
        raise ValueError(f"{program}: {name} has shape {given.shape}, not {aval.shape}. {takes}")
    if given.dtype == aval.dtype:
        return x
    if not (given.weak_type and np.can_cast(given.dtype, aval.dtype, "same_kind")):
        raise TypeError(f"{program}: {name} has dtype {given.dtype}, not {aval.dtype}. {takes}")
    return jnp.asarray(x, aval.dtype)
