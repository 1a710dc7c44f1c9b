"""Runs one call on guarded memory, and sees what it touched."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from .. import _core
from .._library import Library
from .._streams import stream
from .cases import Case, entries, label_of, map_entries
from .late import arriving_late
from .memory import PLAIN, Guarded, strides_of
from .values import Results, Value, element

MAX_OUTPUT_SIZE = 2**21

# The bytes that memory starts with, by what it is. They all differ, so that a stray copy from one
# margin to another shows, and as floats they are NaN, tiny and huge.
FILLS = {"inputs": 0xFF, "outputs": 0xA5, "scratch": 0xFE}
OTHER_FILLS = {"inputs": 0x3C, "outputs": 0x5B, "scratch": 0x47}


class Finding(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


class Refused(Exception):
    """The op said that the call is wrong, which is its right."""


@dataclass
class Setup:
    place: str
    fills: dict[str, int] = field(default_factory=FILLS.copy)
    like: Results | None = None  # if given, the case's layouts are used, for these outputs too
    unwanted: Collection[str] = ()
    at_edge: bool = False
    is_late: bool = False  # see late.py


class Runner:
    """`announce` is told where each call is, in case it is the process's last, and then ""."""

    def __init__(
        self, library: Library, crash_report: int, announce: Callable[[str], None]
    ) -> None:
        self.announce = announce
        self._kernel_of = cache(library._kernel_of)
        self.setup = Setup("cpu")
        self.buffers: list[tuple[str, str, Guarded]] = []  # each role, label and tensor
        self.returned: dict[str, Any] = {}  # the last call's outputs, by name
        self.open_outputs: list[str] = []  # whose kernel may not expect to be refused memory
        _core.watch(self._allocate, crash_report)

    def _guard(self, role: str, label: str, *described: Any, **options: Any) -> _core.Tensor:
        dtype, shape, strides = described
        guarded = Guarded(
            dtype, shape, strides, self.setup.place, self.setup.fills[role], **options
        )
        self.buffers.append((role, label, guarded))
        return guarded.tensor

    def _allocate(
        self, name: str | None, entry: int, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> _core.Tensor:
        if name and math.prod(shape) > MAX_OUTPUT_SIZE and name not in self.open_outputs:
            raise MemoryError("the result is too large to check")
        role = ("outputs", label_of(name, entry)) if name else ("scratch", "its scratch memory")
        with stream(None) if self.setup.is_late else nullcontext():  # so as not to wait
            return self._guard(*role, dtype, shape, strides)

    def _arguments(self, case: Case) -> dict[str, Any]:
        def place_input(label: str, value: Value) -> _core.Tensor:
            layout = PLAIN if self.setup.like is None else case.layouts.get(label, PLAIN)
            described = value.dtype, value.shape, strides_of(value.shape, layout)
            return self._guard(
                "inputs", label, *described, value=value, layout=layout, at_edge=self.setup.at_edge
            )

        tensors = {
            p.name: map_entries(p, case.arguments[p.name], place_input) for p in case.op.inputs
        }
        return case.arguments | tensors

    def _out(self, case: Case) -> Any:
        like, layout = (
            self.setup.like or {},
            case.layouts.get("out", PLAIN if self.setup.is_late else None),
        )

        def place_output(label: str, is_open: bool) -> Any:
            if label in self.setup.unwanted:
                return False
            if not layout or is_open or label not in like:
                return None
            described = like[label].dtype, like[label].shape, strides_of(like[label].shape, layout)
            return self._guard("outputs", label, *described, layout=layout)

        out = []
        for param in case.op.outputs:
            count = len(self.returned[param.name]) if param.is_list else 0
            labels = [label_of(param.name, k) for k in (range(count) if param.is_list else [-1])]
            placed = [place_output(label, param.is_open) for label in labels]
            out.append(placed if param.is_list else placed[0])
        return out[0] if len(out) == 1 else tuple(out)

    def run(self, case: Case, setup: Setup, doing: str = "") -> Results:
        """A call with `like` or `unwanted` follows a plain one, which gives the lists' lengths."""
        self.setup, self.buffers = setup, []
        self.open_outputs = [param.name for param in case.op.outputs if param.is_open]
        arguments = self._arguments(case)
        if case.op.outputs and (setup.like is not None or setup.unwanted):
            arguments["out"] = self._out(case)
        where = f"on {setup.place}{', ' * bool(doing)}{doing}"
        self.announce(where)
        _core.take_error()
        tensors = [guarded for _, _, guarded in self.buffers]
        try:
            with arriving_late(tensors) if setup.is_late else nullcontext():
                returned = self._kernel_of(case.op.name)(**arguments)
            _core.synchronize()
        except (ValueError, TypeError, IndexError, MemoryError, RuntimeError) as error:
            # A kernel that passes on a failure of ext_tensor_data has asked for the wrong thing.
            if isinstance(error, RuntimeError) or re.match(r"\w+: ext_\w+: ", str(error)):
                raise Finding("fails", f"{error} ({where})") from None
            self._inspect(case, where)
            raise Refused(str(error)) from None
        finally:
            self.announce("")
        listed = [returned] if len(case.op.outputs) == 1 else returned or []
        self.returned = {p.name: each for p, each in zip(case.op.outputs, listed, strict=True)}
        return self._inspect(case, where)

    def results_or_none(self, case: Case, place: str) -> Results | None:
        """For a call on the side, which the next `run` does not follow."""
        returned = self.returned
        try:
            return self.run(case, Setup(place), f"in {case.op.name}, on other values")
        except Refused:
            return None
        finally:
            self.returned = returned

    def _inspect(self, case: Case, where: str) -> Results:
        mutated = {
            label
            for p in case.op.inputs
            if p.mutated
            for label, _ in entries(p, case.arguments[p.name])
        }
        results = {}
        for role, label, guarded in self.buffers:
            value, changed, stray = guarded.inspect()
            if stray:
                raise Finding("writes out of bounds", f"It wrote {stray} {label} ({where}).")
            if role == "outputs" or label in mutated:
                results[label] = value
            elif role == "inputs" and changed.any():
                name, _ = element(label, changed)
                raise Finding(
                    "changes an input", f"It wrote to {name}, which is not declared mut ({where})."
                )
        return results
