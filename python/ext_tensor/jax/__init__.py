"""Every op in JAX. The first call with a JAX array imports this.

Import it yourself only to run a program that jax.export saved.
"""

from jax.interpreters import ad, batching

from .. import _library
from . import _autodiff, _op, _primitive, _vmap

__all__: list[str] = []

ad.primitive_jvps[_primitive.call_p] = _autodiff.jvp
batching.primitive_batchers[_primitive.call_p] = _vmap.batch

for _each in _library.loaded():
    _op.register(_each)
_library.on_load.append(_op.replace)
