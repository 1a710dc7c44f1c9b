"""Every op in JAX. The first call with a JAX array imports this.

Import it yourself only to run a program that jax.export saved.
"""

from .. import _library
from ._op import register

for _each in _library.loaded():
    register(_each)
_library.on_load.append(register)
