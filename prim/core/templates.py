"""Split an argument into its arrays and a hashable template of everything else."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import jax
import numpy as np

# (the tree structure, or None for a lone leaf; each leaf frozen, or None where an array goes)
Template = tuple[Any, tuple[Any, ...]]
ARRAY: Template = (None, (None,))

_PLAIN = frozenset({int, bool, str, type(None)})


class NotStatic(Exception):
    """A value that has to be known while tracing is a tracer, or cannot be hashed."""


def is_dynamic(leaf: Any) -> bool:
    """Whether a leaf is traced: an array or a number, but not an enum or the like."""
    kind: Any = type(leaf)
    return _is_dynamic_type(kind)


@cache
def _is_dynamic_type(kind: Any) -> bool:
    arrays = (jax.Array, jax.core.Tracer, np.ndarray, np.number, np.bool_)
    if kind in (int, float, complex, bool) or issubclass(kind, arrays):
        return True
    return kind.__module__.startswith(("jax", "ml_dtypes")) and (
        issubclass(kind, (int, float, complex, np.generic)) or hasattr(kind, "aval")
    )


def split(value: Any, arrays: list[Any]) -> Template:
    """The template of a pytree. Its numbers and arrays are appended to `arrays`."""
    if is_dynamic(value):
        arrays.append(value)
        return ARRAY
    leaves, tree = jax.tree.flatten(value)
    arrays.extend(leaf for leaf in leaves if is_dynamic(leaf))
    return tree, tuple(None if is_dynamic(leaf) else _freeze(leaf) for leaf in leaves)


def static(value: Any) -> Template:
    """The template of an attribute, which holds all of it."""
    return None, (_freeze(value),)


def count(template: Template) -> int:
    """How many arrays fill the template."""
    return template[1].count(None)


def fill(template: Template, arrays: Iterable[Any], keep_static: bool = True) -> Any:
    """The inverse of `split`. A cotangent does not keep the static leaves: it has None there."""
    tree, frozen = template
    remaining = iter(arrays)
    leaves = [next(remaining) if f is None else _thaw(f) if keep_static else None for f in frozen]
    return leaves[0] if tree is None else jax.tree.unflatten(tree, leaves)


def _freeze(value: Any) -> tuple[Any, Any]:
    """A hashable copy that tells 1 from 1.0 and 0.0 from -0.0, and in which NaN equals NaN."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float:
        return kind, value if value and value == value else repr(value)
    if kind is tuple or kind is list:
        return kind, tuple(map(_freeze, value))
    if kind is slice:
        return kind, (_freeze(value.start), _freeze(value.stop), _freeze(value.step))
    if kind is dict:
        return kind, tuple(map(_freeze, value.items()))
    if isinstance(value, jax.core.Tracer):
        raise NotStatic(f"a traced {jax.typeof(value).str_short()}")
    if isinstance(value, (np.ndarray, np.number, np.bool_, jax.Array)):
        array = np.asarray(value)
        if array.ndim == 0:
            return _freeze(array.item())
        return np.ndarray, (array.shape, array.dtype, array.tobytes())
    try:
        hash(value)
    except TypeError:
        raise NotStatic(f"an unhashable {kind.__name__}") from None
    return kind, value


def _thaw(frozen: tuple[Any, Any]) -> Any:
    kind, content = frozen
    if kind is float:
        return float(content)
    if kind in (tuple, list, dict):
        return kind(map(_thaw, content))
    if kind is slice:
        return slice(*map(_thaw, content))
    if kind is np.ndarray:
        shape, dtype, data = content
        return np.frombuffer(data, dtype).reshape(shape)
    return content
