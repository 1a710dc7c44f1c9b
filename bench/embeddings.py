"""Makes a `Case` of emb_layernorm, from given tensors."""

from collections.abc import Sequence

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from .case import F32, Case, nbytes


def torch_embedding(
    ids: Sequence[Tensor], tables: Sequence[Tensor], scale: Tensor, bias: Tensor
) -> Tensor:
    """The same in PyTorch: adds up a row of each table, and normalises the sum."""
    total = F.embedding(ids[0], tables[0])
    for k in range(1, len(ids)):
        total = total + F.embedding(ids[k], tables[k])
    return F.layer_norm(total, scale.shape, scale, bias)


def embedding(ids: list[Tensor], tables: list[Tensor], scale: Tensor, bias: Tensor) -> Case:
    distinct_rows = sum(len(torch.unique(each)) for each in ids)
    wide = torch.promote_types(scale.dtype, F32)

    def reference() -> Tensor:
        exact = torch_embedding(ids, [t.to(wide) for t in tables], scale.to(wide), bias.to(wide))
        return exact.to(scale.dtype)

    return Case(
        lambda: et.ops.emb_layernorm(ids, tables, scale, bias),
        {"eager": lambda: torch_embedding(ids, tables, scale, bias)},
        nbytes(*ids, scale, bias) + distinct_rows * scale.nbytes,
        reference,
        rtol=2 * torch.finfo(scale.dtype).eps,
        atol=1e-4,
        op="emb",
        operands=(ids, tables, scale, bias),
    )
