"""The forward ops, one file for each family."""

from prim.ops.activations import *
from prim.ops.arithmetic import *
from prim.ops.classification import *
from prim.ops.complex_parts import *
from prim.ops.convolution import *
from prim.ops.creation import *
from prim.ops.cumulative import *
from prim.ops.elementary import *
from prim.ops.factorizations import *
from prim.ops.gathering import *
from prim.ops.indexing import *
from prim.ops.linalg import *
from prim.ops.losses import *
from prim.ops.matrix_functions import *
from prim.ops.normalization import *
from prim.ops.norms import *
from prim.ops.pooling import *
from prim.ops.probabilities import *
from prim.ops.rearranging import *
from prim.ops.reductions import *
from prim.ops.resampling import *
from prim.ops.rounding import *
from prim.ops.scattering import *
from prim.ops.segments import *
from prim.ops.shape import *
from prim.ops.slicing import *
from prim.ops.sorting import *
from prim.ops.sparse_linalg import *
from prim.ops.special import *
from prim.ops.spectral import *
from prim.ops.triangular import *

# Star imports from here take the ops, and not the modules that hold them.
__all__ = [name for name, value in list(globals().items()) if callable(value)]
