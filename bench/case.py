"""What a case is made of: seeded data, our call, its peers, and the check of its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Outputs = Tensor | Sequence[Tensor]
Call = Callable[[], Outputs]
Shape = tuple[int, ...]
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# PyTorch can hardly compute on these unsigned dtypes, so their signed twins stand in for them.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
COMPARED_AT_ONCE = 2**27  # elements, so that checking a 10 GB result needs little more memory
FLOAT32_ERROR = 1e-5  # the relative error that is allowed to a long sum in float32
CPU_FIRST_DIM_DIVISOR = 8  # shapes are given for a GPU; the slower CPU gets a part of the first dim


def as_list(outputs: Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def nbytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signed(x: Tensor) -> Tensor:
    """Views an unsigned dtype that PyTorch can't compute on as signed. Others pass through."""
    return x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x


def count_wrong(got: Tensor, want: Tensor, rtol: float, atol: float) -> int:
    """How many elements differ by more than the tolerance. Raises if shapes or dtypes do."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise ValueError(f"got {got.dtype} {got.shape}, wanted {want.dtype} {want.shape}")
    wrong = 0
    for a, b in zip(
        *(torch.split(t.flatten(), COMPARED_AT_ONCE) for t in (got, want)), strict=True
    ):
        a, b = (t.float() if t.itemsize < 4 else signed(t) for t in (a, b))
        wrong += int((~torch.isclose(a, b, rtol, atol)).sum())
    return wrong


def check_elementwise(theirs: Tensor, ours: Tensor) -> None:
    """Checks, with a loose tolerance, that an external peer computes the same as we do."""
    atol = 0.02 if ours.is_floating_point() else 1
    if wrong := count_wrong(theirs.to(ours.dtype), ours, rtol=0.02, atol=atol):
        raise ValueError(f"{wrong} of its {ours.numel()} values are not ours")


def check_in_norm(theirs: Tensor, ours: Tensor) -> None:
    """Checks that the difference is small in norm, relative to the norm of our result.

    Unlike `check_elementwise`, this suits values of any scale, and a peer that rounds its
    intermediate results.
    """
    error = float((theirs.float() - ours.float()).norm() / ours.float().norm())
    if not error <= 0.05:  # so that NaN fails too
        raise ValueError(f"its values are {error:.1%} away from ours")


class InPlacePeer(NamedTuple):
    """A peer that may write over its inputs. It has its own copies, which `restore` fills again."""

    call: Call
    restore: Callable[[], None]


@dataclass
class Case:
    """One thing to time: our call and its peers, each already bound to the same inputs."""

    ours: Call
    eager: dict[str, Call]  # each good way to compute it in PyTorch, by name; the fastest counts
    input_bytes: int  # each input once, and each distinct table row once
    reference: Call | None = None  # the right result, where eager["eager"] is absent or inexact
    rtol: float = 0.0
    atol: float = 0.0
    compilable: bool = True  # whether torch.compile is a peer
    # Which op this is, and its arguments. gradients.py and the external peers make their own
    # calls from these.
    op: str = ""
    operands: tuple[Any, ...] = ()

    def compiled(self) -> Call:
        """The torch.compile peer."""
        return torch.compile(self.eager["eager"], fullgraph=True, dynamic=False)

    def liger(self) -> InPlacePeer | None:
        """The Liger peer, for a case that has one."""
        return None

    def compulsory_bytes(self, outputs: Sequence[Tensor]) -> int:
        """The bytes that any implementation has to read or write. They set the limit."""
        return self.input_bytes + nbytes(*outputs)

    def absolute_tolerance(self, want: Tensor) -> float:
        """The `atol` for one output. A subclass may derive it from the wanted values."""
        return self.atol

    def check(self, outputs: Outputs) -> None:
        """Raises ValueError unless our outputs match the reference."""
        wanted = (self.reference or self.eager["eager"])()
        for got, want in zip(as_list(outputs), as_list(wanted), strict=True):
            if wrong := count_wrong(got, want, self.rtol, self.absolute_tolerance(want)):
                raise ValueError(f"{wrong} of {got.numel()} values are wrong")


class Data:
    """Makes random tensors on a device. Every instance gives the same sequence of values."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def scaled(self, first_dim: int) -> int:
        """A first dim's size on this device, given its size on a GPU."""
        return max(1, first_dim // CPU_FIRST_DIM_DIVISOR) if self.device == "cpu" else first_dim

    def batch(self, shape: Shape) -> Shape:
        """A shape on this device, given the shape on a GPU: only the first dim is scaled."""
        return (self.scaled(shape[0]), *shape[1:])

    def normal(self, shape: Shape, dtype: torch.dtype = F32) -> Tensor:
        drawn = torch.complex64 if dtype.is_complex else F32
        values = torch.randn(shape, dtype=drawn, device=self.device, generator=self.generator)
        return values.to(dtype)

    def positive(self, shape: Shape) -> Tensor:
        """Uniform in [0.5, 1.5), which is safe for a divisor or the base of a power."""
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
        """Uniform lengths of sequences. Their number is scaled for the device."""
        return self.integers(shortest, longest, (self.scaled(sequences),))

    def zipf_shares(self, count: int) -> Tensor:
        """Shares of 1 that follow Zipf's law (in proportion to 1 / rank), in random order."""
        shares = 1 / (1 + torch.randperm(count, device=self.device, generator=self.generator))
        return shares.double() / shares.double().sum()

    def zipf_ids(self, uniform: Tensor, count: int) -> Tensor:
        """Turns uniform values in [0, 1) into ids below `count` that follow Zipf's law."""
        return torch.searchsorted(self.zipf_shares(count).cumsum(0), uniform).clamp(max=count - 1)


CaseMaker = Callable[[Data], Case]  # allocates a case's tensors, when its turn comes
Family = Mapping[str, CaseMaker]  # by the case's name
