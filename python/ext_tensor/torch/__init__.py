"""Importing this registers every op with PyTorch, as `torch.ops.<library>.<op>`.

That holds for libraries loaded before it and after. An eager call that needs a gradient imports it
on its own. torch.compile and torch.export.load can't, so import it yourself for those.

It also has the built-in ops as layers: PReLU, SequencePool, EmbeddingBag, EmbeddingPool and
EmbLayerNorm.
"""

# A guide to this package.
#
# Registration, which works for any op from its declaration:
#   _registry.py         defines each op in the dispatcher, and gives it the kernels below
#   _dispatcher_call.py  turns a user's `lib.op(...)` into a call of the dispatcher
#   _schema.py           converts arguments and results to and from the op's schema
#   _op.py               what the kernels know of an op, and the kernel for real tensors
#   _shapes.py           the kernel for fake and meta tensors
#   _autograd/, _autocast.py, _vmap.py, _dtensor/, _tracing/   one feature of PyTorch each
#   _worker_pickling.py  sends ops to spawned processes
#
# The layers, which call the built-in ops as any user would:
#   _modules.py, _lookup_modules.py   their classes
#   _embedding.py, _bert.py           for EmbLayerNorm
#   _embedding_pool.py, _bag.py       for EmbeddingPool and EmbeddingBag
#   _jagged.py                        unpacks nested tensors, for layers and for ops
#
# Pickled models name the layers' classes by module. A pickled torch.fx graph also names each
# function that is passed to torch.fx.wrap. So none of those may be renamed or moved.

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
