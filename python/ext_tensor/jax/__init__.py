"""Makes every op work in JAX, under jit, grad, vmap and shard_map.

The first call with a JAX array imports this module. Import it yourself only to run a program that
jax.export saved.
"""

# One JAX primitive stands for all ops. A call goes through these modules:
#
#   _adapter.py    converts the arguments; _operands.py does so for the inputs
#   _plan.py       checks them, and works out the results' shapes: a Plan
#   _primitive.py  binds the primitive to the arrays, with the Plan as its parameter
#   _xla.py        lowers it to an XLA custom call, which src/hosts/xla/ runs
#
# _autodiff.py and _vmap.py are the primitive's rules for grad and vmap, and _op.py registers each
# library with the C side.

from jax.interpreters import ad, batching

from .. import _library
from . import _autodiff, _op, _primitive, _vmap

__all__: list[str] = []

ad.primitive_jvps[_primitive.call_p] = _autodiff.jvp
batching.primitive_batchers[_primitive.call_p] = _vmap.batch

for _each in _library.loaded():
    _op.register(_each)
_library.on_load.append(_op.register_replacing)
