"""Rows for the gradient ops, on the data of the forward rows, beside PyTorch's backward alone."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import ext_tensor as et
import torch
import torch._functorch.config
from torch import Tensor

from .case import FLOAT32_ERROR, Call, Case, Data, Outputs, Row, listed, nbytes
from .embeddings import embed
from .pointwise import torch_binary, torch_prelu
from .pools import Pool, Sequences, side_by_side
from .rows import ROWS

Formula = Callable[..., Tensor]  # the forward, from the tensors that get a gradient


def backward_of(formula: Formula, inputs: Sequence[Tensor], y_grad: Tensor) -> Call:
    """The first call also runs the forward.

    That call is the clock's warm-up, so it is on the stream that the clock captures. It must be,
    as a backward runs on its forward's stream.
    """

    @cache
    def forward() -> tuple[Tensor, list[Tensor]]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        # Or a compiled backward would overwrite what was saved, and could run only once.
        with torch._functorch.config.patch(donated_buffer=False):  # type: ignore[attr-defined]
            return formula(*leaves), leaves

    return lambda: torch.autograd.grad(*forward(), y_grad, retain_graph=True)


class Gradient(Case):
    """The first formula, in float64, is the reference. `to_compile` names one, or is empty."""

    def __init__(
        self,
        ours: Call,
        formulas: Mapping[str, Formula],
        inputs: Sequence[Tensor],
        y_grad: Tensor,
        bytes_read: int,  # of the forward's inputs
        to_compile: str = "eager",
    ) -> None:
        def reference() -> Outputs:
            wide = [each.double().requires_grad_() for each in inputs]
            y = next(iter(formulas.values()))(*wide)
            exact = torch.autograd.grad(y, wide, y_grad.to(y.dtype))
            return [each.to(inputs[0].dtype) for each in exact]

        super().__init__(
            ours,
            {name: backward_of(formula, inputs, y_grad) for name, formula in formulas.items()},
            bytes_read + y_grad.nbytes,
            reference,
            rtol=max(2 * torch.finfo(inputs[0].dtype).eps, FLOAT32_ERROR),
            compilable=bool(to_compile),
        )
        self.formulas, self.to_compile = formulas, to_compile
        self.inputs, self.y_grad = inputs, y_grad

    def compiled(self) -> Call:
        formula = torch.compile(self.formulas[self.to_compile], fullgraph=True, dynamic=False)
        return backward_of(formula, self.inputs, self.y_grad)

    def absolute_tolerance(self, want: Tensor) -> float:
        # A float32 sum that cancels to near zero keeps the rounding error of a typical one.
        return FLOAT32_ERROR * float(want.square().mean().sqrt())


def embedding(forward: Case, y_grad: Tensor) -> Case:
    ids, tables, scale, bias = forward.operands

    def ours() -> Outputs:
        tables_grad, *others = et.ops.emb_layernorm_grad(ids, tables, scale, bias, y_grad)
        return [*tables_grad, *others]

    formulas = {"eager": lambda *leaves: embed(ids, leaves[:-2], *leaves[-2:])}
    return Gradient(
        ours, formulas, [*tables, scale, bias], y_grad, forward.input_bytes - bias.nbytes
    )


def binary(forward: Case, z_grad: Tensor) -> Case:
    name, (x, y) = forward.op, forward.operands
    ours = partial(getattr(et.ops, f"elementwise_{name}_grad"), x, y, z_grad)
    bytes_read = 0 if name in ("add", "sub") else forward.input_bytes
    theirs = torch_binary(name, x.dtype)
    return Gradient(ours, {"eager": lambda x, y: theirs(x, y)}, [x, y], z_grad, bytes_read)


def prelu(forward: Case, y_grad: Tensor) -> Case:
    x, alpha, mode = forward.operands
    ours = partial(et.ops.prelu_grad, x, alpha, y_grad, mode=mode)
    return Gradient(ours, {"eager": torch_prelu}, [x, alpha], y_grad, forward.input_bytes)


def cast(forward: Case, y_grad: Tensor) -> Case:
    x, _ = forward.operands
    ours = partial(et.ops.cast_grad, x, y_grad, y_grad.dtype)
    return Gradient(ours, {"eager": lambda x: x.to(y_grad.dtype)}, [x], y_grad, 0)


def scatter(s: Sequences) -> Tensor:
    if s.pool != "max":
        return s.index_add()
    zeros, owners = s.x.new_zeros(len(s.counts), s.x.shape[1]), s.owners[:, None].expand_as(s.x)
    return zeros.scatter_reduce(0, owners, s.x, "amax", include_self=False)


def over(pool: Pool, slots: Sequence[Sequences]) -> Formula:
    """Pools other values in the slots' sequences."""
    stand_ins = [copy.copy(s) for s in slots]

    def formula(*xs: Tensor) -> Tensor:
        for s, x in zip(stand_ins, xs, strict=True):
            s.x = x
        return side_by_side(pool, stand_ins)

    return formula


def pooled(forward: Case, y_grad: Tensor) -> Case:
    slots: Sequence[Sequences] = forward.operands
    xs, offsets, kinds = [s.x for s in slots], [s.offsets for s in slots], [s.pool for s in slots]
    # The bag is first because, like ours, it gives a tied maximum's gradient to the first row.
    pools: dict[str, Pool] = {
        "embedding_bag": Sequences.embedding_bag,
        "segment_reduce": Sequences.segment_reduce,
    }
    ours: Call
    if len(slots) == 1:
        ours = partial(et.ops.sequence_pool_grad, xs[0], offsets[0], y_grad, kinds[0])
        to_compile = "scatter_reduce" if kinds == ["max"] else "index_add_"
        if xs[0].itemsize > 2 or kinds == ["max"]:  # it would add halves as halves
            pools[to_compile] = scatter
        if len(slots[0].counts) == 1:
            to_compile, pools = "eager", {"eager": Sequences.whole}
    else:
        ours = partial(et.ops.sequence_pool_concat_grad, xs, offsets, y_grad, kinds)
        to_compile = ""  # a kernel for each slot would be slow to compile
        pools["index_add_, bag"] = lambda s: s.embedding_bag() if s.pool == "max" else s.index_add()
    formulas = {name: over(pool, slots) for name, pool in pools.items()}
    bytes_read = nbytes(*offsets, *[s.x for s in slots if s.pool == "max"])
    return Gradient(
        ours, formulas, xs, y_grad, bytes_read, to_compile if to_compile in pools else ""
    )


def gradient_of(row: Row, data: Data) -> Case:
    forward = row(data)
    (y,) = listed(forward.ours())
    gradient = {"emb": embedding, "prelu": prelu, "pool": pooled, "cast": cast}.get(
        forward.op, binary
    )
    return gradient(forward, y.normal_(generator=data.generator))  # in the result's layout


GRADIENT_ROWS: dict[str, Row] = {
    f"grad {name}": partial(gradient_of, ROWS[name])
    for name in [
        "emb bert-base f16",
        "emb minilm f16",
        "add channel f16",
        "mul channel 7x7 f16",
        "add row bf16",
        "div column f32",
        "pow same f32",
        "prelu channel NCHW f16",
        "prelu channel NHWC f16",
        "pool even sum w128",
        "pool even max w768 f16",
        "pool zipf sum w64",
        "pool concat 64 slots",
        "cast f32>f16",
    ]
}
