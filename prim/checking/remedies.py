"""Why an op usually gives a NaN or an infinity, and what to do about it."""

_DISCARDED = "If a where, an index or a mask discards that entry, prim.rewrite(f) mends this."
_USUAL = f"{_DISCARDED} Otherwise keep its operands finite and inside its domain, or use float64."

FOR_AN_INPUT = "Clean the input, or discard those entries with a where and use prim.rewrite(f)."
FOR_AN_OVERFLOW = "Rescale f, or use float64."

# The names of some ops -> their remedy.
_REMEDIES = {
    "sqrt rsqrt cbrt": (
        f"Its slope is infinite at 0, and it is NaN below. {_DISCARDED} Otherwise add a small "
        "number to its argument."
    ),
    "log log1p log2 xlogy logit": (
        f"Its argument is at or past the edge of its domain. {_DISCARDED} Otherwise work in log "
        "space, with log_softmax or logsumexp."
    ),
    "norm std hypot abs atan2": (
        f"It has a kink at 0. {_DISCARDED} So it does for an even power of a norm. Otherwise "
        "keep its argument away from 0."
    ),
    "div divide reciprocal integer_pow": (
        f"It divides by 0, or by a number too small for the dtype. {_DISCARDED} Otherwise add a "
        "small number to the divisor."
    ),
    "pow": (
        "Its base is 0 or negative. prim.rewrite(f) mends whole powers, and entries that are "
        "discarded."
    ),
    "exp expm1 sinh cosh": (
        f"It overflows. {_DISCARDED} Otherwise subtract the maximum first, or use softplus or "
        "logsumexp."
    ),
    "asin acos atanh acosh erf_inv arcsin arccos arctanh arccosh": (
        f"Its argument is at or past 1 or -1. {_DISCARDED} Otherwise clip it inside the domain, "
        "or use atan2 for an angle."
    ),
    "eig eigh eigvalsh eigvals svd": (
        "It has repeated eigenvalues or singular values, where the vectors have no derivative. "
        "prim.rewrite cannot mend that: use traces and determinants of the matrix, or split the"
        " values with a small perturbation."
    ),
    "det": ("The matrix is singular. prim.rewrite(f) mends this."),
    "slogdet inv solve lu cholesky qr triangular_solve": (
        "The matrix is singular, or not positive definite. Add a small multiple of the identity."
    ),
    "logsumexp logsumexp_impl logaddexp softmax": (
        "All its logits are -inf. prim.rewrite(f) mends logsumexp and logaddexp; for softmax, "
        "leave one entry unmasked."
    ),
}


def remedy_for(name: str) -> str:
    return next((text for names, text in _REMEDIES.items() if name in names.split()), _USUAL)
