"""The forward of EmbLayerNorm: the sum of several embedding layers, normalised.

It is one call of the op emb_layernorm wherever that gives the same result as calling the layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import ops
from .._torch_private import may_have_hooks


def fixed_setting(number: Any) -> Any:
    """Marks a layer's float setting as a constant. With dynamic=True, torch.compile would otherwise
    take it for one that changes from call to call."""
    return guard_scalar(number) if isinstance(number, float) else number


def embed(
    layers: Sequence[Any], ids: Sequence[Tensor], norm: Any, rows: Tensor | None = None
) -> Tensor:
    """norm(rows + layers[0](ids[0]) + layers[1](ids[1]) + ...), where `rows` is [B, S, H] or None.

    The op reads only the layers' weights. So if anyone has changed what a layer does, the layers
    are called instead. That is checked at each call, as hooks and wrappers may be added at any
    time.
    """
    if not _can_fuse(layers, norm, rows):
        terms = [layer(_without_last_one(each)) for layer, each in zip(layers, ids, strict=True)]
        total, *others = terms if rows is None else [rows, *terms]
        for term in others:
            total = total + term
        normalised: Tensor = norm(total)
        return normalised
    tables, ids = [_table_of(layer) for layer in layers], list(ids)
    if rows is not None:  # as a table with a row for each token
        tables.insert(0, rows.flatten(0, 1))
        ids.insert(0, torch.arange(tables[0].shape[0], device=rows.device).view(rows.shape[:2]))
    y: Tensor = ops.emb_layernorm(ids, tables, norm.weight, norm.bias, fixed_setting(norm.eps))
    return y


def _without_last_one(ids: Tensor) -> Tensor:
    """Ids of Paddle's shape [B, S, 1] as [B, S], which is how the op reads them."""
    return ids.squeeze(2) if ids.ndim == 3 else ids


torch.fx.wrap("_without_last_one")


def _is_stock(layer: Any, kind: type[nn.Module]) -> bool:
    """Whether a layer is PyTorch's own, unchanged. LoRA, FSDP and offloading change one by a
    subclass, a hook, or a `forward` on the instance."""
    return type(layer) is kind and "forward" not in vars(layer) and not may_have_hooks(layer)


def _only_looks_up(layer: Any) -> bool:
    """Whether a layer is an unchanged nn.Embedding, with no option that the op lacks."""
    if not _is_stock(layer, nn.Embedding):
        return False
    return layer.max_norm is None and not layer.scale_grad_by_freq and not layer.sparse


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor of no subclass, and so not sharded or quantised. While a model is
    exported every tensor is of a subclass, so then all count as plain."""
    is_exported = isinstance(tensor, Tensor) and torch.compiler.is_exporting()
    return is_exported or type(tensor) in (Tensor, nn.Parameter)


def _can_fuse(layers: Sequence[Any], norm: Any, rows: Tensor | None) -> bool:
    if not _is_stock(norm, nn.LayerNorm) or not all([_only_looks_up(each) for each in layers]):
        return False
    terms = [layer.weight for layer in layers] + ([] if rows is None else [rows])
    if not all([is_plain(each) for each in [*terms, norm.weight, norm.bias]]):
        return False
    first = terms[0]
    # Under CUDA's autocast, PyTorch's layer norm returns float32 even for 16-bit floats.
    is_widened = first.is_cuda and torch.is_autocast_enabled("cuda") and first.element_size() < 4
    return (
        all([(each.dtype, each.shape[-1]) == (first.dtype, first.shape[-1]) for each in terms])
        and (rows is None or rows.ndim == 3)
        and norm.weight.ndim == 1
        and norm.weight.dtype in (first.dtype, torch.float32)
        and not is_widened
    )


def _table_of(layer: nn.Embedding) -> Tensor:
    """The layer's weight, made so that a padding row gets no gradient."""
    table: Tensor = layer.weight
    if layer.padding_idx is not None and table.requires_grad and torch.is_grad_enabled():
        table = _FrozenRow.apply(table, layer.padding_idx)  # type: ignore[no-untyped-call]
    return table


class _FrozenRow(torch.autograd.Function):
    """A table as it is, but its padding row gets no gradient, as in torch.nn.Embedding."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor, row: int) -> Tensor:
        return table.view_as(table)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.row = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].select_scatter(grads[0].new_zeros(grads[0].shape[1]), 0, ctx.row), None
