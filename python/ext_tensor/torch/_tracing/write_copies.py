"""Has an op write copies of its `mut` inputs, which are then copied back.

That is for traces in which the compiler would otherwise direct the op's writes to the wrong memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._torch_private import functionalization
from .._schema import Operator, Wanted, invoke

# The ops that Inductor drops where they change nothing.
_MAY_BE_DROPPED = {
    *("cat", "ceil", "clone", "constant_pad_nd", "convert_element_type", "copy", "device_put"),
    *("floor", "pow", "repeat", "round", "slice_scatter", "trunc"),
}


def are_needed(op: Operator, arguments: list[Any], for_views: bool) -> bool:
    """Whether a call must write copies. Pass `for_views` if the trace can't use a variant of the
    op, and so has no other way to write a view."""
    if not functionalization:
        return False
    pairs = zip(op.params, arguments, strict=True)
    for tensor in [
        each for param, value in pairs if param.mutated for each in param.entries(value)
    ]:
        base = functionalization.base_of(tensor)
        node = functionalization.node_of(tensor if base is None else base)
        if (for_views and base is not None) or (node and _may_become_offset_view(node)):
            return True
    return False


def _may_become_offset_view(node: Any) -> bool:
    """Whether Inductor may turn an fx node's tensor into a view that does not start its storage.

    Given `x[1:].clone()`, Inductor drops the clone. If it then needs a copy after all, for an op to
    write, it wrongly copies from the start of x.
    """
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_view = getattr(node.target, "is_view", False) or name == "_unsafe_view"
    if not is_view and name not in _MAY_BE_DROPPED:
        return False
    for source in node.all_input_nodes:
        value = source.meta.get("val")
        if not isinstance(value, Tensor):
            continue
        if is_view or statically_known_true(value.numel() == node.meta["val"].numel()):
            is_offset = not statically_known_true(value.storage_offset() == 0)
            if is_offset or _may_become_offset_view(source):
                return True
    return False


def _lasting_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy that Inductor does not drop, as it would a plain clone. It is made by
    padding the tensor with one element, and then cutting that off."""
    padded = torch.nn.functional.pad(tensor.flatten(), (0, 1))
    return padded[:-1].view(tensor.shape).clone()


def invoke_on_copies(op: Operator, arguments: list[Any], wanted: Wanted) -> list[Any]:
    """As `invoke`, but the op writes copies, which are then copied to the `mut` inputs."""
    copies = [
        param.map(_lasting_copy, value) if param.mutated else value
        for param, value in zip(op.params, arguments, strict=True)
    ]
    results = invoke(op, copies, wanted)
    for param, value, copy in zip(op.params, arguments, copies, strict=True):
        if param.mutated:
            for original, written in zip(param.entries(value), param.entries(copy), strict=True):
                original.copy_(written)
    return results
