"""Wall-clock cases for inference in ONNX Runtime: a model with our ops, beside its stock export.

"Stock" is the same model with PyTorch's own ops, exported to ONNX's standard nodes. Inputs and
outputs stay on the device, and each time includes the session's wait for the GPU.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import ext_tensor.onnx
import torch
import torch.nn.functional as F
from ext_tensor import ops
from torch import Tensor, nn

from .case import check_in_norm
from .formulas import library
from .timing import Times, WallClockCases, wall_times

ROUNDS = 200
TIME_BUDGET = 3e6  # microseconds, for each contestant
VOCABULARY, WIDTH, HEADS, LENGTH = 30522, 384, 12, 128  # MiniLM's


class Layer(nn.Module):
    """One layer of a BERT: attention and an MLP. It uses none of our ops."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = (y.unflatten(2, (HEADS, -1)).transpose(1, 2) for y in self.project(x).chunk(3, 2))
        weights = (q @ k.mT * (WIDTH // HEADS) ** -0.5 + bias).softmax(-1)
        x = self.first_norm(x + self.merge((weights @ v).transpose(1, 2).flatten(2)))
        y: Tensor = self.second_norm(x + self.down(F.gelu(self.up(x))))
        return y


class Encoder(nn.Module):
    """A BERT that gives the mean of each sentence's tokens.

    Our ops can do its two ends: the embedding at the start, and the mean at the end.
    """

    uses_ours = False
    opset = 20

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH) for rows in (VOCABULARY, 512, 2))
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, words: Tensor, kinds: Tensor, mask: Tensor, offsets: Tensor) -> Tensor:
        """Stock takes the mean by `mask`, and ours by `offsets`.

        In `offsets`, each sentence and its padding are two sequences, which keeps the shapes fixed.
        The paddings' means are dropped.
        """
        ids = [words, torch.arange(LENGTH)[None], kinds]
        if self.uses_ours:
            tables = [table.weight for table in self.tables]
            x = ops.emb_layernorm(ids, tables, self.norm.weight, self.norm.bias)
        else:
            x = self.norm(self.tables[0](ids[0]) + self.tables[1](ids[1]) + self.tables[2](ids[2]))
        for layer in self.layers:
            x = layer(x, (mask[:, None, None] - 1) * 1e4)
        if self.uses_ours:
            pooled: Tensor = ops.sequence_pool(x.flatten(0, 1), offsets, "average")
            return pooled[::2]
        mean: Tensor = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return mean


class AddNorm(nn.Module):
    """A residual add and an RMSNorm, which our formula does in one op."""

    uses_ours = False
    opset = 23  # the first with a node for RMSNorm, so that the stock export is fused too

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width))
        self.function = library().add_rms_norm

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        if self.uses_ours:
            return self.function(x, residual, self.weight)
        total = x + residual
        return F.rms_norm(total, self.weight.shape, self.weight, 1e-6), total


ModelAndInputs = tuple[nn.Module, tuple[Tensor, ...]]


def sentences(layers: int, count: int, dtype: torch.dtype) -> ModelAndInputs:
    """An encoder of that many layers, and `count` sentences of random lengths, padded."""
    lengths = torch.randint(LENGTH // 4, LENGTH + 1, (count,))
    starts = torch.arange(count) * LENGTH
    ends = torch.stack([starts + lengths, starts + LENGTH], 1).flatten()
    mask = (torch.arange(LENGTH) < lengths[:, None]).to(dtype)
    words, kinds = (torch.randint(rows, (count, LENGTH)) for rows in (VOCABULARY, 2))
    return Encoder(layers).to(dtype), (words, kinds, mask, F.pad(ends, (1, 0)))


def rows_to_norm(rows: int, width: int, dtype: torch.dtype) -> ModelAndInputs:
    return AddNorm(width).to(dtype), tuple(torch.randn(2, rows, width).to(dtype))


def measure(make: Callable[[torch.dtype], ModelAndInputs], device: str) -> Times:
    """Exports the model with our ops and without, checks that they agree, and times both."""
    import onnxruntime

    from .onnx_sessions import bind_tensors, open_session

    torch.manual_seed(0)
    dtype = torch.float16 if device == "cuda" else torch.float32
    stock, inputs = make(dtype)
    ours: Any = copy.deepcopy(stock)
    ours.uses_ours = True
    device_inputs = [each.to(device) for each in inputs]
    # A mode's name is added to the contestant's, and its settings go to the CUDA provider.
    modes: dict[str, dict[str, str]] = {"": {}}
    if device == "cuda":
        modes[" in a graph"] = {"enable_cuda_graph": "1"}
    calls, outputs = {}, {}
    for name, model in {"Ours": ours, "Stock": stock}.items():
        program = torch.onnx.export(model.eval(), inputs, opset_version=ours.opset, verbose=False)
        assert program
        for mode, settings in modes.items():
            options = onnxruntime.SessionOptions()
            # ONNX Runtime's idle threads would spin, and take cores from our ops' threads.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            ext_tensor.onnx.register(options)
            session = open_session(
                program.model_proto.SerializeToString(), options, device, **settings
            )
            shapes = [each.shape for each in session.get_outputs()]
            outputs[name + mode] = [torch.zeros(s, dtype=dtype, device=device) for s in shapes]
            calls[name + mode] = bind_tensors(session, device_inputs, outputs[name + mode])
    if device == "cuda":
        torch.cuda.synchronize()  # the sessions have streams of their own
    wall_times(calls, 5)  # a warm-up, in which the CUDA graphs are captured
    for results in outputs.values():
        for got, want in zip(results, outputs["Stock"], strict=True):
            check_in_norm(got, want)
    return wall_times(calls, ROUNDS, TIME_BUDGET)


def serving_cases(device: str) -> WallClockCases:
    problems = {
        "serve minilm 1x128": partial(sentences, 6, 1),
        "serve minilm 64x128": partial(sentences, 6, 64),
        "serve minilm's two ends 64x128": partial(sentences, 0, 64),
        "serve add_rms_norm 16x4096": partial(rows_to_norm, 16, 4096),
        "serve add_rms_norm 8192x4096": partial(rows_to_norm, 8192, 4096),
    }
    return {name: partial(measure, make, device) for name, make in problems.items()}
