"""The grad and double-grad rule of each op, as `<op>_grad` and `<op>_double_grad`.

Each file holds the rules for the file of the same name in `prim/ops`.
"""

from composite_rules import (
    activations,
    arithmetic,
    classification,
    complex_parts,
    convolution,
    creation,
    cumulative,
    elementary,
    factorizations,
    gathering,
    indexing,
    linalg,
    losses,
    matrix_functions,
    normalization,
    norms,
    pooling,
    probabilities,
    rearranging,
    reductions,
    resampling,
    rounding,
    scattering,
    segments,
    shape,
    slicing,
    sorting,
    sparse_linalg,
    special,
    spectral,
    triangular,
)
from prim.core.op import our_ops as _our_ops

_RULES = {
    f"{name}_{role}": rule.function
    for name, op in _our_ops().items()
    for role, rule in op.rules.items()
}
globals().update(_RULES)
__all__ = sorted(_RULES)
