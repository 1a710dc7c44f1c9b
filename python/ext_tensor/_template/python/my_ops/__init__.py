"""Ops that take PyTorch, NumPy and CuPy tensors. See help() on each."""

from importlib.resources import files

import ext_tensor as et

library = et.load(str(files(__name__) / "libmy_ops.so"))

normalize = library.normalize
swiglu = library.swiglu
