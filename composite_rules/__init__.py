"""The grad and double-grad rule of each op, as `<op>_grad` and `<op>_double_grad`.

Each file holds the rules for the file of the same name in `prim/ops`.
"""

from composite_rules.activations import *
from composite_rules.arithmetic import *
from composite_rules.complex_parts import *
from composite_rules.creation import *
from composite_rules.cumulative import *
from composite_rules.elementary import *
from composite_rules.factorizations import *
from composite_rules.gathering import *
from composite_rules.indexing import *
from composite_rules.linalg import *
from composite_rules.losses import *
from composite_rules.normalization import *
from composite_rules.rearranging import *
from composite_rules.reductions import *
from composite_rules.rounding import *
from composite_rules.scattering import *
from composite_rules.shape import *
from composite_rules.slicing import *
from composite_rules.sorting import *
from composite_rules.special import *
