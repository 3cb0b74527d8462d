"""The one table of what each of JAX's primitives and functions is.

A primitive that JAX exports is known by its object, so that another of the same name is not taken
for it. One that the table lacks is opaque: it is run as it is, and nothing is assumed of it.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from jax.extend.core import Primitive

from prim.graph import axes, compat
from prim.graph.types import Eqn


class Calculus(Enum):
    """How the results vary with the operands."""

    CONSTANT = auto()  # its derivative is zero
    LINEAR = auto()  # in its `data` operands taken together
    PIECEWISE = auto()  # linear between its kinks
    BILINEAR = auto()
    QUOTIENT = auto()
    LOG_DET = auto()
    SMOOTH = auto()  # its derivative is made of itself and of simpler primitives
    UNKNOWN = auto()


class Layout(Enum):
    """Which entries of the operands an entry of the result depends on."""

    ENTRYWISE = auto()  # the same entry, after broadcasting
    MOVES = auto()  # it is a copy of one entry
    WRITES = auto()  # the same entry, and the updates that the indices send there
    RUNNING = auto()  # those before it along an axis
    WINDOW = auto()  # those near it
    ROWS = auto()  # all that agree with it on the batch axes
    BODY = auto()  # as its bodies say


class Form(Enum):
    """How an equation runs its bodies."""

    GROUP = auto()  # once, and the body may take its place
    WRAPPER = auto()  # once, with something that opening it would lose, such as a sharding
    CHECKPOINT = auto()
    SCAN = auto()
    WHILE = auto()
    COND = auto()
    SHARD_MAP = auto()
    CUSTOM = auto()  # once, and its derivative is a rule's
    CALL = auto()  # one of our ops or rules


class Singular(Enum):
    """Where finite operands give a value or a derivative that is not finite."""

    NOWHERE = auto()
    POLE = auto()  # a divisor of 0
    ROOT = auto()  # at 0 and below
    LOGARITHM = auto()  # at the edge of its domain and past it
    POWER = auto()  # a base of 0 or less
    ORIGIN = auto()  # where all its operands are 0
    UNIT = auto()  # at 1 or -1, and past them
    OVERFLOW = auto()
    NO_LOGITS = auto()  # where all its operands are -inf
    DETERMINANT = auto()  # in JAX's rule, at a singular matrix
    MATRIX = auto()  # at a singular matrix
    REPEATED = auto()  # at repeated eigenvalues or singular values
    ELSEWHERE = auto()


class Selects(Enum):
    """Which entries of its operands it leaves out."""

    CASE = auto()  # those of the cases that its first operand does not choose
    GREATEST = auto()
    LEAST = auto()
    BETWEEN = auto()  # lax.clamp
    POSITIVE = auto()
    PLACES = auto()  # those at some places, whatever they hold


@dataclass(frozen=True)
class Traits:
    """
    Attributes:
        batch_axes: the axes that it does not mix.
        data: the operands that are not indices or predicates.
        op: the name of our op that computes the same, and differentiates it better.
        is_exponential: whether it is 0 where its first operand is far below 0.
        is_collective: whether its results depend on the device, or on other devices' values.
    """

    calculus: Calculus = Calculus.UNKNOWN
    layout: Layout = Layout.ROWS
    batch_axes: axes.AxisRule = axes.none
    singular: Singular = Singular.ELSEWHERE
    data: slice = field(default_factory=lambda: slice(None))
    selects: Selects | None = None
    form: Form | None = None
    op: str | None = None
    is_exponential: bool = False
    is_collective: bool = False


OPAQUE = Traits()

_C, _L, _S = Calculus, Layout, Singular


def _each(calculus: Calculus, singular: Singular = _S.NOWHERE, **more: object) -> Traits:
    return replace(Traits(calculus, _L.ENTRYWISE, axes.entrywise, singular), **more)  # type: ignore[arg-type]


def _smooth(singular: Singular = _S.NOWHERE, **more: object) -> Traits:
    return _each(_C.SMOOTH, singular, **more)


def _rows(calculus: Calculus, batch_axes: axes.AxisRule, **more: object) -> Traits:
    return _each(calculus, batch_axes=batch_axes, **{"layout": _L.ROWS, **more})  # type: ignore[arg-type]


def _moves(batch_axes: axes.AxisRule = axes.entrywise, **more: object) -> Traits:
    return _rows(_C.LINEAR, batch_axes, layout=_L.MOVES, **more)


def _writes(calculus: Calculus, **more: object) -> Traits:
    data = slice(0, 3, 2)
    return _rows(calculus, axes.scatter, layout=_L.WRITES, data=data, selects=_PLACES, **more)


def _matrix(singular: Singular, calculus: Calculus = _C.UNKNOWN, core: int = 2) -> Traits:
    return _rows(calculus, axes.batch(core), singular=singular)


def _body(form: Form, **more: object) -> Traits:
    return replace(Traits(_C.SMOOTH, _L.BODY, form=form), **more)  # type: ignore[arg-type]


_PLACES, _ITSELF = Selects.PLACES, ""  # as `op`, the op of the row's own name
_AXES, _AXIS, _WINDOWS = axes.mixing("axes"), axes.mixing("axis"), axes.mixing(axes.windowed)

_PRIMITIVES = {
    # Entry by entry
    "eq ne lt le gt ge eq_to lt_to le_to is_finite and or not xor clz population_count mulhi "
    "shift_left shift_right_arithmetic shift_right_logical "
    "stop_gradient floor ceil round sign": _each(_C.CONSTANT),
    "add add_any sub neg real imag conj complex convert_element_type copy name stage "
    "reshard sharding_constraint layout_constraint relayout with_memory_space_constraint": _each(
        _C.LINEAR
    ),
    "pvary": _each(_C.LINEAR, is_collective=True),
    "select_n": _each(_C.LINEAR, data=slice(1, None), selects=Selects.CASE),
    "max": _each(_C.PIECEWISE, selects=Selects.GREATEST),
    "min": _each(_C.PIECEWISE, selects=Selects.LEAST),
    "clamp": _each(_C.PIECEWISE, selects=Selects.BETWEEN),
    "abs reduce_precision": _each(_C.PIECEWISE),
    "rem": _each(_C.PIECEWISE, _S.POLE),
    "mul": _each(_C.BILINEAR),
    "div": _each(_C.QUOTIENT, _S.POLE),
    "square one_minus_square polynomial fma fmuladd sin cos sinpi cospi atanpi": _smooth(),
    "tanh atan erf": _smooth(op=_ITSELF),
    "logistic": _smooth(op="sigmoid"),
    "erfc": _smooth(op="erf"),
    "integer_pow": _smooth(_S.POLE),  # if the power is negative
    "tanpi": _smooth(_S.POLE),
    "tan lgamma digamma": _smooth(_S.ELSEWHERE, op=_ITSELF),
    "asinh": _smooth(_S.OVERFLOW, op=_ITSELF),
    "sqrt rsqrt": _smooth(_S.ROOT, op=_ITSELF),
    "cbrt": _smooth(_S.ROOT),
    "pow": _smooth(_S.POWER, op=_ITSELF),
    "exp exp2": _smooth(_S.OVERFLOW, is_exponential=True),
    "exp2m1 sinh cosh": _smooth(_S.OVERFLOW),
    "expm1": _smooth(_S.OVERFLOW, op=_ITSELF),
    "log log2p1": _smooth(_S.LOGARITHM),
    "log1p log2": _smooth(_S.LOGARITHM, op=_ITSELF),
    "asin acos acosh atanh": _smooth(_S.UNIT, op=_ITSELF),
    "asinpi acospi": _smooth(_S.UNIT),
    "erf_inv": _smooth(_S.UNIT, op="erfinv"),
    "atan2": _smooth(_S.ORIGIN, op=_ITSELF),
    "atan2pi": _smooth(_S.ORIGIN),
    "polygamma zeta": _smooth(_S.ELSEWHERE),
    "bessel_i0e": _smooth(_S.ELSEWHERE, op="i0e"),
    "bessel_i1e": _smooth(_S.ELSEWHERE, op="i1e"),
    "igamma_grad_a": _each(_C.UNKNOWN, _S.ELSEWHERE, op="gammainc"),
    "igamma": _smooth(_S.ELSEWHERE, op="gammainc"),
    "igammac": _smooth(_S.ELSEWHERE, op="gammaincc"),
    "random_gamma_grad regularized_incomplete_beta nextafter": _each(_C.UNKNOWN, _S.ELSEWHERE),
    # Moving entries
    "broadcast_in_dim": _moves(axes.broadcast),
    "reshape": _moves(axes.reshape),
    "transpose": _moves(axes.transpose),
    "squeeze rev": _moves(axes.mixing("dimensions")),
    "concatenate tile": _moves(),
    "stack": _moves(_AXIS),
    "unstack": _moves(_AXIS, selects=_PLACES),
    "slice split": _moves(selects=_PLACES),
    "pad": _moves(axes.mixing(axes.padded), selects=_PLACES),
    "gather": _moves(axes.gather, data=slice(1), selects=_PLACES),
    "dynamic_slice": _moves(data=slice(1), selects=_PLACES),
    "dynamic_update_slice": _moves(data=slice(2), selects=_PLACES),
    "scatter scatter-add scatter-sub": _writes(_C.LINEAR),
    "scatter-max scatter-min": _writes(_C.PIECEWISE),
    "scatter-mul": _writes(_C.UNKNOWN),
    "device_put optimization_barrier": _rows(_C.LINEAR, axes.entrywise),
    # Along some axes
    "reduce_and reduce_or reduce_xor argmax argmin": _rows(_C.CONSTANT, _AXES),
    "reduce_sum": _rows(_C.LINEAR, _AXES),
    "reduce_max": _rows(_C.PIECEWISE, _AXES, selects=Selects.GREATEST),
    "reduce_min": _rows(_C.PIECEWISE, _AXES, selects=Selects.LEAST),
    "reduce_prod": _rows(_C.SMOOTH, _AXES),
    "reduce": _rows(_C.UNKNOWN, axes.mixing("dimensions"), singular=_S.ELSEWHERE),
    "cumsum": _rows(_C.LINEAR, _AXIS, layout=_L.RUNNING),
    "cummax cummin": _rows(_C.PIECEWISE, _AXIS, layout=_L.RUNNING),
    "cumprod": _rows(_C.SMOOTH, _AXIS, layout=_L.RUNNING),
    "cumlogsumexp": _rows(
        _C.UNKNOWN, _AXIS, layout=_L.RUNNING, singular=_S.NO_LOGITS, op="logcumsumexp"
    ),
    "sort": _rows(_C.PIECEWISE, axes.mixing("dimension")),
    "top_k": _rows(_C.PIECEWISE, _AXIS),
    "approx_top_k": _rows(_C.PIECEWISE, axes.mixing("reduction_dimension")),
    "fft": _rows(_C.LINEAR, axes.mixing(axes.transformed)),
    "bitcast_convert_type": _rows(_C.CONSTANT, axes.batch(0)),
    "reduce_window_sum": _rows(_C.LINEAR, _WINDOWS, layout=_L.WINDOW),
    "reduce_window_max reduce_window_min": _rows(_C.PIECEWISE, _WINDOWS, layout=_L.WINDOW),
    "reduce_window": _rows(_C.UNKNOWN, _WINDOWS, layout=_L.WINDOW, singular=_S.ELSEWHERE),
    "select_and_gather_add select_and_scatter_add": _rows(_C.PIECEWISE, _WINDOWS),
    "select_and_scatter": _rows(_C.UNKNOWN, _WINDOWS, singular=_S.ELSEWHERE),
    "dot_general": _rows(_C.BILINEAR, axes.product),
    "conv_general_dilated": _rows(_C.BILINEAR, axes.convolution, layout=_L.WINDOW),
    "iota empty empty2 zeros_like dim_as_value": _rows(_C.CONSTANT, axes.none),
    # Matrices
    "lu cholesky": _matrix(_S.MATRIX, _C.SMOOTH),
    "triangular_solve": _rows(_C.SMOOTH, axes.triangular, singular=_S.MATRIX),
    "qr geqrf geqp3 ormqr householder_product hessenberg tridiagonal "
    "cholesky_update symmetric_product": _matrix(_S.MATRIX),
    "tridiagonal_solve": _matrix(_S.MATRIX, core=1),
    "lu_pivots_to_permutation": _matrix(_S.NOWHERE, _C.CONSTANT, core=1),
    "eig eigh svd schur": _matrix(_S.REPEATED),
    # Bodies
    "jit call closed_call eval_jaxpr": _body(Form.GROUP),
    "custom_vmap_call composite xla_metadata_call": _body(Form.WRAPPER),
    "remat2": _body(Form.CHECKPOINT),
    "scan": _body(Form.SCAN),
    "while": _body(Form.WHILE),
    "cond": _body(Form.COND),
    "shard_map": _body(Form.SHARD_MAP),
    "custom_jvp_call custom_vjp_call call_hi_primitive": _body(Form.CUSTOM),
    "custom_linear_solve": _body(Form.CUSTOM, singular=_S.MATRIX),
    # Devices
    "psum psum_invariant all_gather all_gather_invariant all_to_all ppermute pbroadcast "
    "reduce_scatter pmax pmin": _rows(_C.PIECEWISE, axes.none, is_collective=True),
    "axis_index": _rows(_C.CONSTANT, axes.none, is_collective=True),
    # Random numbers, references, callbacks, foreign kernels, and the innards of other transforms
    "random_bits random_clone random_fold_in random_gamma random_poisson random_seed random_split "
    "random_unwrap random_wrap raw_bits rng_bit_generator rng_uniform threefry2x32 threefry4x32 "
    "philox2x32 philox4x32 iota_2x32_shape from_edtype to_edtype "
    "accum_grad_in_ref addupdate empty_ref free_ref freeze get new_ref swap pin unpin run_state "
    "box_get box_set new_box log_extend log_read new_log core_map "
    "after_all create_token check debug_callback debug_print io_callback pure_callback "
    "inspect_sharding dce_sink program_order shape_assertion dimension_size platform_index "
    "call_exported ffi_call custom_partitioning cudnn_fusion ragged_dot_general dot_general_ext "
    "scaled_dot scaled_matmul scaled_matmul_wrapper xla_metadata_value "
    "dot_product_attention_fwd dot_product_attention_fwd_wrapper dot_product_attention_bwd "
    "dot_product_attention_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_bwd "
    "dot_product_attention_fp8_fwd_wrapper dot_product_attention_fp8_bwd_wrapper "
    "dynamic_update_slice_async_start dynamic_update_slice_async_done "
    "custom_lin call_hi_primitive_linearized custom_jvp_call_jaxpr linear_call remat_opt "
    "create_linear broadcast_to tie unreachable": OPAQUE,
    "all_gather_start all_gather_done all_gather_reduced all_gather_reduced_start "
    "all_to_all_start all_to_all_done ragged_all_to_all pbroadcast_start pbroadcast_done "
    "pbroadcast_dynamic pmax_scatter pmin_scatter ppermute_start ppermute_done precv psend "
    "preduced psum_start psum_done psum_invariant_start pxor reduce_scatter_start "
    "reduce_scatter_done reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast "
    "vary_unreduced_cast_p unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start "
    "unreduced_reduce_scatter unreduced_reduce_scatter_start": Traits(is_collective=True),
}

# JAX's functions, which `library.py` recognises, and our ops that stand for no primitive.
_FUNCTIONS = {
    "relu": _each(_C.SMOOTH, selects=Selects.POSITIVE),
    "relu6": _smooth(),
    "softplus log_sigmoid silu mish": _smooth(op=_ITSELF),
    "soft_sign": _smooth(op="softsign"),
    "sinc log_ndtr": _smooth(_S.ELSEWHERE, op=_ITSELF),
    "logaddexp logaddexp2": _smooth(_S.NO_LOGITS, op="logaddexp"),
    "hypot": _smooth(_S.ORIGIN, op=_ITSELF),
    "i0 i1": _smooth(_S.OVERFLOW, op=_ITSELF),
    "log10": _smooth(_S.LOGARITHM),
    "logit": _smooth(_S.LOGARITHM, op=_ITSELF),
    "xlogy xlog1py": _smooth(_S.LOGARITHM, op="xlogy"),
    "divide reciprocal": _smooth(_S.POLE),
    "_with_value": _each(_C.PIECEWISE),
    "_powers": _smooth(),
    "_cofactors": _matrix(_S.ELSEWHERE),  # a loop in its body hides that it mixes no batch axis
    "det": _body(Form.GROUP, singular=_S.DETERMINANT, op=_ITSELF),
    "norm": _body(Form.GROUP, singular=_S.ORIGIN, op=_ITSELF),
    "std": _body(Form.GROUP, singular=_S.ORIGIN),
    "logsumexp": _body(Form.GROUP, singular=_S.NO_LOGITS),
    "softmax": _body(Form.GROUP, singular=_S.NO_LOGITS, is_exponential=True),
    "slogdet": _body(Form.GROUP, singular=_S.MATRIX, calculus=_C.LOG_DET),
}


def _by_name(table: dict[str, Traits]) -> dict[str, Traits]:
    return {
        name: replace(row, op=name) if row.op == _ITSELF else row
        for names, row in table.items()
        for name in names.split()
    }


PRIMITIVES = _by_name(_PRIMITIVES)
FUNCTIONS = _by_name(_FUNCTIONS)
# By our name for it, which is the same but for a few.
OPS = PRIMITIVES | {row.op: row for row in PRIMITIVES.values() if row.op} | FUNCTIONS

_EXPORTED = compat.exported_primitives()
_TABLE: dict[Primitive | str, Traits] = {
    _EXPORTED.get(name, name): row for name, row in PRIMITIVES.items()
}


def primitive_traits(eqn: Eqn) -> Traits:
    primitive = compat.primitive_of(eqn)
    return _TABLE.get(primitive) or _TABLE.get(primitive.name, OPAQUE)
