"""Importing this registers every op with PyTorch, as `torch.ops.<library>.<op>`.

That holds for libraries loaded before it and after. An eager call that needs a gradient imports it
on its own. torch.compile and torch.export.load can't, so import it yourself for those.
"""

import torch

from .. import _bound, _library
from . import _registry, _worker_pickling
from ._lookup_modules import EmbeddingBag, EmbeddingPool
from ._modules import EmbLayerNorm, PReLU, SequencePool

__all__ = ["EmbLayerNorm", "EmbeddingBag", "EmbeddingPool", "PReLU", "SequencePool"]

torch.compiler.assume_constant_result(_bound.share_with_torch)  # type: ignore[no-untyped-call]
_worker_pickling.send_ops_with_their_libraries()
_library.on_load.append(_registry.register)
for _each in _library.loaded():
    _registry.register(_each)
