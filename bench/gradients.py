"""Cases for the built-in ops' gradients, each made from a forward case by `gradient_of`.

Our call is the op's `_grad` op. A peer is PyTorch's backward alone: its forward is not timed.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import ext_tensor as et
import torch
import torch._functorch.config
from torch import Tensor

from .built_in_cases import BUILT_IN_CASES
from .case import FLOAT32_ERROR, Call, Case, CaseMaker, Data, Family, Outputs, as_list, nbytes
from .embeddings import torch_embedding
from .pointwise import torch_binary, torch_prelu
from .pools import Pool, Sequences, side_by_side

Forward = Callable[..., Tensor]  # an op in PyTorch; it takes the tensors that get a gradient


def backward_of(forward: Forward, inputs: Sequence[Tensor], y_grad: Tensor) -> Call:
    """A call of PyTorch's backward. The first call also runs the forward, and keeps its graph.

    A backward runs on the stream of its forward. The first call is the clock's warm-up, so running
    the forward there puts both on the stream that `GpuClock` captures.
    """

    @cache
    def run_forward() -> tuple[Tensor, list[Tensor]]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        # With donated buffers, a compiled backward would overwrite the saved tensors, and so could
        # run only once.
        with torch._functorch.config.patch(donated_buffer=False):  # type: ignore[attr-defined]
            return forward(*leaves), leaves

    return lambda: torch.autograd.grad(*run_forward(), y_grad, retain_graph=True)


class GradientCase(Case):
    """Our gradient op, beside the backward of each of `forwards`.

    The first of them, run in float64, is the reference. `to_compile` names the one that
    torch.compile gets, or is empty for none.
    """

    def __init__(
        self,
        ours: Call,
        forwards: Mapping[str, Forward],
        inputs: Sequence[Tensor],
        y_grad: Tensor,
        bytes_read: int,  # how much of the forward's inputs the gradient has to read
        to_compile: str = "eager",
    ) -> None:
        def reference() -> Outputs:
            wide = [each.double().requires_grad_() for each in inputs]
            y = next(iter(forwards.values()))(*wide)
            exact = torch.autograd.grad(y, wide, y_grad.to(y.dtype))
            return [each.to(inputs[0].dtype) for each in exact]

        super().__init__(
            ours,
            {name: backward_of(forward, inputs, y_grad) for name, forward in forwards.items()},
            bytes_read + y_grad.nbytes,
            reference,
            rtol=max(2 * torch.finfo(inputs[0].dtype).eps, FLOAT32_ERROR),
            compilable=bool(to_compile),
        )
        self.forwards, self.to_compile = forwards, to_compile
        self.inputs, self.y_grad = inputs, y_grad

    def compiled(self) -> Call:
        forward = torch.compile(self.forwards[self.to_compile], fullgraph=True, dynamic=False)
        return backward_of(forward, self.inputs, self.y_grad)

    def absolute_tolerance(self, want: Tensor) -> float:
        # A float32 sum that cancels to near zero keeps the rounding error of a typical one.
        return FLOAT32_ERROR * float(want.square().mean().sqrt())


def embedding(case: Case, y_grad: Tensor) -> Case:
    ids, tables, scale, bias = case.operands

    def ours() -> Outputs:
        tables_grad, *others = et.ops.emb_layernorm_grad(ids, tables, scale, bias, y_grad)
        return [*tables_grad, *others]

    forwards = {"eager": lambda *leaves: torch_embedding(ids, leaves[:-2], *leaves[-2:])}
    return GradientCase(
        ours, forwards, [*tables, scale, bias], y_grad, case.input_bytes - bias.nbytes
    )


def binary(case: Case, z_grad: Tensor) -> Case:
    name, (x, y) = case.op, case.operands
    ours = partial(getattr(et.ops, f"elementwise_{name}_grad"), x, y, z_grad)
    bytes_read = 0 if name in ("add", "sub") else case.input_bytes
    theirs = torch_binary(name, x.dtype)
    return GradientCase(ours, {"eager": lambda x, y: theirs(x, y)}, [x, y], z_grad, bytes_read)


def prelu(case: Case, y_grad: Tensor) -> Case:
    x, alpha, mode = case.operands
    ours = partial(et.ops.prelu_grad, x, alpha, y_grad, mode=mode)
    return GradientCase(ours, {"eager": torch_prelu}, [x, alpha], y_grad, case.input_bytes)


def cast(case: Case, y_grad: Tensor) -> Case:
    x, _ = case.operands
    ours = partial(et.ops.cast_grad, x, y_grad, y_grad.dtype)
    return GradientCase(ours, {"eager": lambda x: x.to(y_grad.dtype)}, [x], y_grad, 0)


def pool_by_scatter(s: Sequences) -> Tensor:
    """Pools by scattering each row into its sequence's result."""
    if s.pool != "max":
        return s.index_add()
    zeros = s.x.new_zeros(len(s.counts), s.x.shape[1])
    sequence_of_row = s.sequence_of_row[:, None].expand_as(s.x)
    return zeros.scatter_reduce(0, sequence_of_row, s.x, "amax", include_self=False)


def forward_of_pool(pool: Pool, slots: Sequence[Sequences]) -> Forward:
    """A function that pools its arguments, in place of the slots' own values."""
    copies = [copy.copy(s) for s in slots]

    def forward(*xs: Tensor) -> Tensor:
        for s, x in zip(copies, xs, strict=True):
            s.x = x
        return side_by_side(pool, copies)

    return forward


def pooled(case: Case, y_grad: Tensor) -> Case:
    slots: Sequence[Sequences] = case.operands
    xs, offsets, kinds = [s.x for s in slots], [s.offsets for s in slots], [s.pool for s in slots]
    # embedding_bag is first, and so the reference, because it treats a tied maximum as we do: the
    # first of the tied rows gets the gradient.
    pools: dict[str, Pool] = {
        "embedding_bag": Sequences.embedding_bag,
        "segment_reduce": Sequences.segment_reduce,
    }
    ours: Call
    if len(slots) == 1:
        ours = partial(et.ops.sequence_pool_grad, xs[0], offsets[0], y_grad, kinds[0])
        to_compile = "scatter_reduce" if kinds == ["max"] else "index_add_"
        if xs[0].itemsize > 2 or kinds == ["max"]:  # or it would sum in 16 bits
            pools[to_compile] = pool_by_scatter
        if len(slots[0].counts) == 1:
            to_compile, pools = "eager", {"eager": Sequences.single_sequence}
    else:
        ours = partial(et.ops.sequence_pool_concat_grad, xs, offsets, y_grad, kinds)
        to_compile = ""  # a kernel for each slot would be slow to compile
        pools["index_add_, bag"] = lambda s: s.embedding_bag() if s.pool == "max" else s.index_add()
    forwards = {name: forward_of_pool(pool, slots) for name, pool in pools.items()}
    bytes_read = nbytes(*offsets, *[s.x for s in slots if s.pool == "max"])
    return GradientCase(
        ours, forwards, xs, y_grad, bytes_read, to_compile if to_compile in pools else ""
    )


def gradient_of(make_case: CaseMaker, data: Data) -> Case:
    """Makes a forward case, and gives the case of its gradient on the same inputs."""
    case = make_case(data)
    (y,) = as_list(case.ours())
    gradient = {"emb": embedding, "prelu": prelu, "pool": pooled, "cast": cast}.get(case.op, binary)
    # y_grad is the forward's result, refilled with random values, so it has that result's layout.
    return gradient(case, y.normal_(generator=data.generator))


GRADIENT_CASES: Family = {
    f"grad {name}": partial(gradient_of, BUILT_IN_CASES[name])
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
