"""Each row of the traits table is true of its primitive, by JAX's own derivatives."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from primitives import NAMES, SHAPE, equations, example
from uncompiled import uncompiled

import prim
from prim.graph import autodiff, dependence, index_maps, jaxprs, traits
from prim.graph.batch_axes import batch_axes_of
from prim.graph.environment import Environment
from prim.graph.linearity import data_places
from prim.graph.traits import Calculus, Layout

X = np.random.default_rng(0).uniform(0.2, 0.8, SHAPE).astype(np.float32)
each_primitive = pytest.mark.parametrize("name", NAMES)

LIST_PRIMITIVES = """
import gc, jax, jax.ad_checkpoint, jax.experimental.ode, jax.scipy.linalg, jax.scipy.special
print(*{p.name for p in gc.get_objects() if isinstance(p, jax.extend.core.Primitive)})
"""


def test_every_primitive_is_classified_or_declared_opaque():
    script = f"import jax.extend.core\n{LIST_PRIMITIVES}"  # where no other package has added any
    names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert len(names) > 200 and not names - set(traits.PRIMITIVES)


def test_a_primitive_is_not_known_by_its_name():
    cube = Primitive("tanh")
    cube.def_abstract_eval(lambda x: x)
    cube.def_impl(lambda x: x**3)
    jax.interpreters.ad.defjvp(cube, lambda t, x: 3 * t * x * x)
    assert prim.derivative(cube.bind, 2)(jnp.float32(2)) == 12


def slopes(eqn, xs, i):
    """The Jacobian of each result in one operand, or None for one that is not of real floats."""
    real = [var.aval.dtype.kind == "f" for var in eqn.outvars]
    f = lambda x: [y for y, r in zip(jaxprs.bind(eqn, [*xs[:i], x, *xs[i + 1 :]]), real) if r]
    jacobian = jax.jacfwd if autodiff.has_forward_mode(eqn) else jax.jacrev
    found = iter(jacobian(f)(xs[i]))
    return [next(found) if r else None for r in real]


@each_primitive
def test_what_the_table_says_of_dependence_and_linearity(name):
    jaxpr, eqns = equations(name)
    eqn, row = eqns[-1], traits.PRIMITIVES[name]
    moving = [
        i
        for i, atom in enumerate(eqn.invars)
        if atom.aval.dtype.kind == "f" and atom.aval.ndim and atom not in jaxpr.constvars
    ]
    if name == "custom_linear_solve":  # JAX cannot differentiate it in its transposes' constants
        moving = [moving[0], moving[-1]]
    rng = np.random.default_rng(1)
    chosen = [rng.random(var.aval.shape) < 0.1 for var in eqn.outvars]

    @jax.jit
    def measure(x):
        read = Environment(jaxpr, [x]).compute
        xs, outs = list(map(read, eqn.invars)), list(map(jnp.asarray, chosen))
        needed = [dependence.needed(eqn, i, outs, read) for i in moving]
        return [slopes(eqn, xs, i) for i in moving], needed, xs, jaxprs.bind(eqn, xs)

    jacobians, needed, xs, ys = jax.tree.map(np.asarray, measure(X))
    for i, of_results, entries in zip(moving, jacobians, needed):
        for jacobian, sources, out in zip(of_results, batch_axes_of(eqn), chosen):
            if jacobian is not None and jacobian.any():
                assert np.broadcast_to(entries, xs[i].shape)[jacobian[out].any(0)].all()
                at = np.nonzero(jacobian)
                assert all((at[b] == at[out.ndim + a]).all() for b, a in sources[i])
    if row.calculus is Calculus.LINEAR:
        jax.tree.map(np.testing.assert_allclose, jacobians, jax.device_get(measure(X / 2)[0]))
    read = lambda atom: xs[[other is atom for other in eqn.invars].index(True)]
    if row.layout is Layout.MOVES:
        for result, y in enumerate(ys):
            rebuilt = np.full(y.shape, 0.5, y.dtype)
            for i in data_places(eqn):
                coordinates, valid = index_maps.origins(eqn, i, read, result)
                rebuilt = np.where(valid, xs[i][tuple(coordinates)], rebuilt)
            np.testing.assert_array_equal(rebuilt, y)
    if name == "scatter-add":
        rebuilt, (coordinates, _) = xs[0].copy(), index_maps.targets(eqn, read)
        np.add.at(rebuilt, tuple(coordinates), xs[2])
        np.testing.assert_allclose(rebuilt, ys[0])


@each_primitive
@pytest.mark.sweep(3)
def test_a_discarded_row_passes_through(name):
    """The last row is NaN, after a root whose slope is NaN too."""
    f = lambda x: example(name)(jnp.sqrt(x))[:2]
    weighted = lambda x: (y := f(x)).ravel() @ jnp.cos(np.arange(y.size))
    along = lambda g: lambda x: jax.jvp(g, [x], [X])[1]
    slope = along if name == "while" else jax.grad
    padded = np.concatenate([X[:2] ** 2, -X[2:]])
    got, expected = uncompiled(lambda a, b: (slope(prim.rewrite(weighted))(a), slope(weighted)(b)))(
        padded, X**2
    )
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-4)
