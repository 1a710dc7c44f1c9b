"""Runs a call once, with every tensor in guarded memory, and sees what the kernel wrote."""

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
from .cases import Case
from .delayed_stream import inputs_arriving_late
from .labels import NOT_IN_A_LIST, entries, label_of, map_entries
from .memory import PLAIN, GuardedTensor, strides_of
from .values import Results, Value, element

MAX_OUTPUT_SIZE = 2**21  # elements; a call with a larger output counts as refused

# The byte that memory is filled with before a call, by its role. They all differ, so that a stray
# copy from one margin to another is seen. Read as floats, the first three are NaN, tiny and huge.
FILLS = {"inputs": 0xFF, "outputs": 0xA5, "scratch": 0xFE}
OTHER_FILLS = {"inputs": 0x3C, "outputs": 0x5B, "scratch": 0x47}


class Finding(Exception):
    """A bug in the op. `kind` is one of those that docs/check.md lists."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


class Refused(Exception):
    """The op said that the arguments are wrong. That is no bug, as they were made up."""


@dataclass
class Setup:
    """How to run a call. By default it is the plain way: contiguous, and with every output."""

    place: str
    fills: dict[str, int] = field(default_factory=FILLS.copy)
    # The results of a plain call. If they are given, the case's layouts are used, and `out=` may
    # hold tensors of these shapes and dtypes.
    outputs_like: Results | None = None
    unwanted: Collection[str] = ()  # the labels of optional outputs to skip
    at_edge: bool = False  # whether each input ends at a guard page
    is_delayed: bool = False  # see delayed_stream.py


class Runner:
    """Runs the ops of a library. From now on, it allocates all outputs and scratch in the process.

    `note_running` is called before each kernel with words such as "on cpu", and after it with "".
    If the kernel crashes or hangs, the report can thus say where. On a crash, the library's last
    error is written to the file descriptor `crash_report`.
    """

    def __init__(
        self, library: Library, crash_report: int, note_running: Callable[[str], None]
    ) -> None:
        self.note_running = note_running
        self._kernel_of = cache(library._kernel_of)
        self.setup = Setup("cpu")
        self.buffers: list[tuple[str, str, GuardedTensor]] = []  # each role, label and tensor
        self.returned: dict[str, Any] = {}  # the last call's outputs, by name
        # The outputs that a kernel sizes for itself. It may not expect that to fail, so these are
        # not held to MAX_OUTPUT_SIZE.
        self.open_outputs: list[str] = []
        _core.watch(self._allocate, crash_report)

    def _guard(self, role: str, label: str, *described: Any, **options: Any) -> _core.Tensor:
        """Makes a guarded tensor of the `described` dtype, shape and strides, to inspect later."""
        dtype, shape, strides = described
        guarded = GuardedTensor(
            dtype, shape, strides, self.setup.place, self.setup.fills[role], **options
        )
        self.buffers.append((role, label, guarded))
        return guarded.tensor

    def _allocate(
        self, name: str | None, entry: int, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> _core.Tensor:
        """The extension calls this for each output, and with no name for scratch memory."""
        if name and math.prod(shape) > MAX_OUTPUT_SIZE and name not in self.open_outputs:
            raise MemoryError("the result is too large to check")
        role = ("outputs", label_of(name, entry)) if name else ("scratch", "its scratch memory")
        # Filling it on the delayed stream would wait until the delay is over.
        with stream(None) if self.setup.is_delayed else nullcontext():
            return self._guard(*role, dtype, shape, strides)

    def _arguments(self, case: Case) -> dict[str, Any]:
        def guarded_input(label: str, value: Value) -> _core.Tensor:
            layout = PLAIN if self.setup.outputs_like is None else case.layouts.get(label, PLAIN)
            described = value.dtype, value.shape, strides_of(value.shape, layout)
            return self._guard(
                "inputs", label, *described, value=value, layout=layout, at_edge=self.setup.at_edge
            )

        tensors = {
            p.name: map_entries(p, case.arguments[p.name], guarded_input) for p in case.op.inputs
        }
        return case.arguments | tensors

    def _out(self, case: Case) -> Any:
        """The `out=` of a call: a guarded tensor, None to allocate or False to skip, for each."""
        like, layout = (
            self.setup.outputs_like or {},
            case.layouts.get("out", PLAIN if self.setup.is_delayed else None),
        )

        def guarded_output(label: str, is_open: bool) -> Any:
            if label in self.setup.unwanted:
                return False
            if not layout or is_open or label not in like:
                return None
            described = like[label].dtype, like[label].shape, strides_of(like[label].shape, layout)
            return self._guard("outputs", label, *described, layout=layout)

        out = []
        for param in case.op.outputs:
            count = len(self.returned[param.name]) if param.is_list else 0
            labels = [
                label_of(param.name, k)
                for k in (range(count) if param.is_list else [NOT_IN_A_LIST])
            ]
            tensors = [guarded_output(label, param.is_open) for label in labels]
            out.append(tensors if param.is_list else tensors[0])
        return out[0] if len(out) == 1 else tuple(out)

    def run(self, case: Case, setup: Setup, doing: str = "") -> Results:
        """Gives the call's results, or raises a Finding or Refused. `doing` goes into a report.

        A call with `outputs_like` or `unwanted` must follow a plain one, from which it takes the
        lengths of the output lists.
        """
        self.setup, self.buffers = setup, []
        self.open_outputs = [param.name for param in case.op.outputs if param.is_open]
        arguments = self._arguments(case)
        if case.op.outputs and (setup.outputs_like is not None or setup.unwanted):
            arguments["out"] = self._out(case)
        where = f"on {setup.place}{', ' * bool(doing)}{doing}"
        self.note_running(where)
        _core.take_error()  # clears it, so that a crash does not report an earlier call's error
        tensors = [guarded for _, _, guarded in self.buffers]
        try:
            with inputs_arriving_late(tensors) if setup.is_delayed else nullcontext():
                returned = self._kernel_of(case.op.name)(**arguments)
            _core.synchronize()
        except (ValueError, TypeError, IndexError, MemoryError, RuntimeError) as error:
            # A message such as "my_op: ext_tensor_data: ..." is no refusal of the arguments. It
            # means that the kernel misused our API, and passed the failure on.
            if isinstance(error, RuntimeError) or re.match(r"\w+: ext_\w+: ", str(error)):
                raise Finding("fails", f"{error} ({where})") from None
            self._inspect(case, where)
            raise Refused(str(error)) from None
        finally:
            self.note_running("")
        listed = [returned] if len(case.op.outputs) == 1 else returned or []
        self.returned = {p.name: each for p, each in zip(case.op.outputs, listed, strict=True)}
        return self._inspect(case, where)

    def results_or_none(self, case: Case, place: str) -> Results | None:
        """Runs an extra call, and gives None if it is refused. It leaves `returned` as it was."""
        returned = self.returned
        try:
            return self.run(case, Setup(place), f"in {case.op.name}, on other values")
        except Refused:
            return None
        finally:
            self.returned = returned

    def _inspect(self, case: Case, where: str) -> Results:
        """Gives the results, or raises a Finding if the kernel wrote where it should not."""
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
