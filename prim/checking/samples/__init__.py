"""The arguments that `prim check` and the tests try each op on. One file for each family."""

import importlib
import pkgutil
from functools import cache

from prim.checking.samples._draw import Sample


@cache
def all_samples() -> dict[str, list[Sample]]:
    families = [m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")]
    modules = [importlib.import_module(f"{__name__}.{family}") for family in families]
    return {name: samples for module in modules for name, samples in module.SAMPLES.items()}
