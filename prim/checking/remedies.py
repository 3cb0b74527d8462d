"""Why an op usually gives a NaN or an infinity, and what to do about it."""

from prim.graph import traits, walker
from prim.graph.bodies import bodies_of
from prim.graph.equations import differentiated_by, name_of, traits_of
from prim.graph.traits import Singular
from prim.graph.types import Eqn, Jaxpr
from prim.rewriting.transform import SCOPE

FOR_AN_OVERFLOW = "Rescale f, or use float64."
FOR_REPEATS = (
    "prim.rewrite(f) repairs this. Otherwise pass unique_indices=True, if they are unique."
)

_DISCARDED = (
    "If a where, an index or a mask discards that entry, or it is locally constant, "
    "prim.rewrite(f) repairs this."
)
_SMOOTH = f"{_DISCARDED} So it does for a smooth function of a norm or a root."

# The cause, what rewriting can do for it, and what else helps. Of several, the first one counts.
_REMEDIES = {
    Singular.REPEATED: (
        "It has repeated eigenvalues or singular values, where the vectors have no derivative.",
        f"{_DISCARDED} So it does for a symmetric sum or product of the values.",
        "write a symmetric function of the values w as sums and products that treat each alike, "
        "such as sum(f(w)) and prod(f(w)). Use prim.spectral_map(f, a) for V f(w) V', and "
        "prim.polar(a) for U V'.",
    ),
    Singular.DETERMINANT: (
        "The matrix is singular.",
        "prim.rewrite(f) repairs this.",
        "use prim.det.",
    ),
    Singular.MATRIX: (
        "The matrix is singular, or not positive definite.",
        _DISCARDED,
        "add a small multiple of the identity.",
    ),
    Singular.NO_LOGITS: (
        "All its logits are -inf.",
        "prim.rewrite(f) repairs logsumexp and logaddexp, and a row of softmax that is discarded.",
        "leave one entry unmasked.",
    ),
    Singular.UNIT: (
        "Its argument is at or past 1 or -1.",
        _DISCARDED,
        "clip it inside the domain, or use atan2 for an angle.",
    ),
    Singular.ORIGIN: (
        "It has a kink at 0.",
        _SMOOTH,
        "keep its argument away from 0.",
    ),
    Singular.LOGARITHM: (
        "Its argument is at or past the edge of its domain.",
        _DISCARDED,
        "work in log space, with log_softmax or logsumexp.",
    ),
    Singular.ROOT: (
        "Its slope is infinite at 0, and it is NaN below.",
        _SMOOTH,
        "add a small number to its argument.",
    ),
    Singular.POWER: (
        "Its base is 0 or negative.",
        "prim.rewrite(f) repairs whole powers, and entries that are discarded.",
        "keep the base above 0.",
    ),
    Singular.POLE: (
        "It divides by 0, or by a number too small for the dtype.",
        _DISCARDED,
        "add a small number to the divisor.",
    ),
    Singular.OVERFLOW: (
        "It overflows.",
        f"{_DISCARDED} So it does where a quotient or a logarithm brings it back into range.",
        "subtract the maximum first, or use softplus or logsumexp.",
    ),
}
_INFINITE = (
    "An operand is infinite.",
    "If that is a constant, or an exponential that overflowed, prim.rewrite(f) repairs this.",
    "use a large finite number in its place.",
)
_USUAL = ("", _DISCARDED, "keep its operands finite and inside its domain, or use float64.")


def _is_rewritten(eqn: Eqn) -> bool:
    return SCOPE in str(eqn.source_info.name_stack)


def remedy_for(eqn: Eqn, has_infinite_operand: bool) -> str:
    named = traits.OPS.get(differentiated_by(eqn) or name_of(eqn), traits.OPAQUE)
    found = {named.singular, traits_of(eqn).singular}
    if found.isdisjoint(_REMEDIES):
        inside = (e for body in bodies_of(eqn) for e in walker.equations(body, walker.ALL))
        found = {traits_of(inner).singular for inner in inside}
    cause, rewriting, other = next((v for k, v in _REMEDIES.items() if k in found), _USUAL)
    if has_infinite_operand and Singular.NO_LOGITS not in found:
        cause, rewriting, other = _INFINITE
    advice = (
        other[0].upper() + other[1:] if _is_rewritten(eqn) else f"{rewriting} Otherwise {other}"
    )
    return f"{cause} {advice}".lstrip()


def for_an_input(jaxpr: Jaxpr) -> str:
    advice = "" if any(map(_is_rewritten, jaxpr.eqns)) else " and use prim.rewrite(f)"
    return f"Clean the input, or discard those entries with a where{advice}."
