"""What a row is made of: seeded data, our call, its peers and its compulsory bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Outputs = Tensor | Sequence[Tensor]
Call = Callable[[], Outputs]
Shape = tuple[int, ...]
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
COMPARED_AT_ONCE = 2**27  # elements, so that checking 10 GB needs little more
FLOAT32_ERROR = 1e-5  # what float32 arithmetic may lose over a long sum


def listed(outputs: Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def nbytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signed(x: Tensor) -> Tensor:
    """The same bits, for the unsigned dtypes on which PyTorch can't compute."""
    return x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x


def count_wrong(got: Tensor, want: Tensor, rtol: float, atol: float) -> int:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise ValueError(f"got {got.dtype} {got.shape}, wanted {want.dtype} {want.shape}")
    wrong = 0
    for a, b in zip(
        *(torch.split(t.flatten(), COMPARED_AT_ONCE) for t in (got, want)), strict=True
    ):
        a, b = (t.float() if t.itemsize < 4 else signed(t) for t in (a, b))
        wrong += int((~torch.isclose(a, b, rtol, atol)).sum())
    return wrong


def check_roughly(theirs: Tensor, ours: Tensor) -> None:
    """Makes sure that another framework was asked for the same thing."""
    atol = 0.02 if ours.is_floating_point() else 1
    if wrong := count_wrong(theirs.to(ours.dtype), ours, rtol=0.02, atol=atol):
        raise ValueError(f"{wrong} of its {ours.numel()} values are not ours")


def check_in_norm(theirs: Tensor, ours: Tensor) -> None:
    """Like check_roughly, for values of any scale, from a peer that rounds along the way."""
    error = float((theirs.float() - ours.float()).norm() / ours.float().norm())
    if not error <= 0.05:  # so that NaN fails too
        raise ValueError(f"its values are {error:.1%} away from ours")


class Overwriter(NamedTuple):
    """A peer that may write over its inputs. It has its own copies, which `restore` fills again."""

    call: Call
    restore: Callable[[], None]


@dataclass
class Case:
    """One row, with its data in place."""

    ours: Call
    eager: dict[str, Call]  # every good way to say it in PyTorch; the fastest counts
    input_bytes: int  # each input once, and each distinct table row once
    reference: Call | None = None  # where eager is not precise enough to be the reference
    rtol: float = 0.0
    atol: float = 0.0
    compilable: bool = True
    op: str = ""  # with the operands, for its gradient's row and for other frameworks
    operands: tuple[Any, ...] = ()

    def compiled(self) -> Call:
        return torch.compile(self.eager["eager"], fullgraph=True, dynamic=False)

    def liger(self) -> Overwriter | None:
        return None

    def compulsory_bytes(self, outputs: Sequence[Tensor]) -> int:
        return self.input_bytes + nbytes(*outputs)

    def absolute_tolerance(self, want: Tensor) -> float:
        return self.atol

    def check(self, outputs: Outputs) -> None:
        wanted = (self.reference or self.eager["eager"])()
        for got, want in zip(listed(outputs), listed(wanted), strict=True):
            if wrong := count_wrong(got, want, self.rtol, self.absolute_tolerance(want)):
                raise ValueError(f"{wrong} of {got.numel()} values are wrong")


class Data:
    """Seeded random tensors, made on the device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def scaled(self, first_dim: int) -> int:
        """A CPU runs an eighth of the first dim."""
        return max(1, first_dim // 8) if self.device == "cpu" else first_dim

    def batch(self, shape: Shape) -> Shape:
        return (self.scaled(shape[0]), *shape[1:])

    def normal(self, shape: Shape, dtype: torch.dtype = F32) -> Tensor:
        drawn = torch.complex64 if dtype.is_complex else F32
        values = torch.randn(shape, dtype=drawn, device=self.device, generator=self.generator)
        return values.to(dtype)

    def positive(self, shape: Shape) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self.generator) + 0.5

    def integers(
        self, low: int, high: int, shape: Shape, dtype: torch.dtype = torch.int64
    ) -> Tensor:
        """Uniform, with both ends included."""
        drawn = SIGNED.get(dtype, dtype)
        return torch.randint(
            low, high + 1, shape, dtype=drawn, device=self.device, generator=self.generator
        ).view(dtype)

    def lengths(self, sequences: int, shortest: int, longest: int) -> Tensor:
        return self.integers(shortest, longest, (self.scaled(sequences),))

    def zipf_shares(self, count: int) -> Tensor:
        """In random order, each in proportion to 1 / rank. They add up to 1."""
        shares = 1 / (1 + torch.randperm(count, device=self.device, generator=self.generator))
        return shares.double() / shares.double().sum()


Row = Callable[[Data], Case]
