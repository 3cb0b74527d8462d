"""Higher-order differentiation on JAX, from composite grad and double-grad rules."""

import composite_rules as _rules  # declares each op's rules
from prim.checking.checker import check
from prim.checking.explainer import Explanation, explain
from prim.checking.report import Report
from prim.core.errors import RuleError
from prim.core.op import Op, op, registry
from prim.core.op import our_ops as _our_ops
from prim.factorization.factor import Factor, factorize
from prim.ops import *
from prim.ops._bounds import with_bounds_checks
from prim.program.backward import append_backward, gradients
from prim.program.decomposition import decompose
from prim.program.program import Program, make_program
from prim.rewriting.spectral_map import spectral_map
from prim.rewriting.staging import rewrite
from prim.solvers.laplace.fit import Fit, laplace_fit
from prim.solvers.laplace.marginal import Posterior, laplace_marginal
from prim.solvers.nlp import nlp
from prim.sparse.api import derivative_tensor, hessian, jacobian
from prim.sparse.matrices import LowRank, to_scipy
from prim.taylor.mean import batch_mean
from prim.taylor.operators import (
    biharmonic,
    derivative,
    derivatives_up_to,
    divergence,
    hessian_diagonal,
    laplacian,
    partials,
    value_grad_laplacian,
)
from prim.taylor.propagation import jet

__all__ = [
    *sorted(_our_ops()),
    *"Explanation Op Program Report RuleError append_backward batch_mean biharmonic check".split(),
    *"decompose derivative derivatives_up_to explain gradients laplacian make_program op".split(),
    *"partials registry rewrite spectral_map value_grad_laplacian with_bounds_checks".split(),
    *"derivative_tensor divergence hessian hessian_diagonal jacobian jet nlp".split(),
    *"Factor Fit LowRank Posterior factorize laplace_fit laplace_marginal to_scipy".split(),
]

__version__ = "0.2.0"
