"""The built-in ops. Each is made from its declaration in C; see help() on one."""

from ._library import builtins as _builtins

globals().update({name: getattr(_builtins, name) for name in _builtins.__all__})
__all__ = _builtins.__all__
__getattr__ = _builtins.__getattr__  # whose error lists the ops
