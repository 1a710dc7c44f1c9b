"""Mends a mistake of Inductor's, up to PyTorch 2.16 at least, that would spoil writes in place.

It takes a view's symbolic storage offset for 0. With dynamic sizes, any custom op that writes
`cache[1]` is then given `cache[0]`.
"""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


@functools.cache
def keep_storage_offsets() -> None:
    with _disable_current_modes():  # a trace is under way, and the import makes tensors
        from torch._inductor.lowering import lowerings
        from torch._inductor.virtualized import V

    def traced_offset(_: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = traced_offset
