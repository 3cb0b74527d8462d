"""Higher-order differentiation on JAX, from composite grad and double-grad rules."""

import composite_rules as _rules  # declares each op's rules
from prim.checking.checker import check
from prim.checking.report import Report
from prim.core.errors import RuleError
from prim.core.op import Op, op, registry
from prim.ops import *
from prim.ops._bounds import with_bounds_checks

__version__ = "0.1.0"
