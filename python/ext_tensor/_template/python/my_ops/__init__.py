"""Ops that take PyTorch, NumPy and CuPy tensors. See help() on each."""

from importlib.resources import files

try:
    import ext_tensor as et
except ModuleNotFoundError as error:
    error.msg += "; my_ops needs ext_tensor, from its repository or its wheel, and not from PyPI"
    raise

library = et.load(str(files(__name__) / "libmy_ops.so"))

normalize = library.normalize
swiglu = library.swiglu
