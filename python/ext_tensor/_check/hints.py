"""Hints: a Python file in which an op's author helps the check. For an op `f` it may define:

f_inputs      a function that replaces made-up arguments by valid ones
f_reference   a function that gives the right results
f_tolerance   an error to allow, besides rounding
"""

import inspect
import re
import runpy
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .cases import Case, Unfit
from .draws import Draws
from .labels import entries, param_name_of
from .values import Value


def _saved_in(case: Case) -> list[str]:
    return [param.name for param in case.op.outputs if param.saved]


class Hints:
    """The hints in the file at `path`, or none. `ops` names the library's ops, to catch typos."""

    def __init__(self, path: Path | None, ops: Collection[str]) -> None:
        self.members: dict[str, Any] = {}
        if path:
            sys.path.insert(0, str(path.absolute().parent))  # as when it is run as a script
            self.members = runpy.run_path(str(path))
        for name in self.members:
            hint = re.fullmatch(r"([^_].*)_(inputs|reference|tolerance)", name)
            if hint and hint[1] not in ops:
                raise ValueError(f"{path} has {name}, but the library has no op {hint[1]}")

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Calls a hint with only those arguments that it has parameters for."""
        wanted = inspect.signature(self.members[name]).parameters
        if not any(each.kind == each.VAR_KEYWORD for each in wanted.values()):
            arguments = {key: value for key, value in arguments.items() if key in wanted}
        return self.members[name](**arguments)

    def tolerance(self, op: str) -> float:
        return float(self.members.get(f"{op}_tolerance", 0))

    def make_valid(self, case: Case, draws: Draws) -> Case:
        """Replaces the arguments that `<op>_inputs` gives, cast to the dtypes that were drawn."""
        name = f"{case.op.name}_inputs"
        if name not in self.members:
            return case
        changes = self._call(name, {"rng": draws.generator("hints")} | case.as_numpy())
        if changes is None:
            raise Unfit
        if unknown := set(changes) - set(case.arguments):
            raise ValueError(f"{name} gave {min(unknown)!r}, which {case.op.name} does not take")
        for param in case.op.inputs:
            drawn = [value.dtype for _, value in entries(param, case.arguments[param.name])]
            if changes.get(param.name) is None:
                continue
            if not drawn:
                del changes[param.name]  # an optional input, which this call leaves out
            elif param.is_list:
                listed = enumerate(changes[param.name])
                changes[param.name] = [Value.of(drawn[k % len(drawn)], each) for k, each in listed]
            else:
                changes[param.name] = Value.of(drawn[0], changes[param.name])
        return Case(case.op, case.arguments | changes)

    def reference(self, case: Case, got: dict[str, Value]) -> dict[str, Value] | None:
        """The right results, with the labels and dtypes of `got`, or None if there is no reference.

        They are what `<op>_reference` returns, and what it leaves in the inputs that are `mut`.
        """
        name, outputs = f"{case.op.name}_reference", case.op.outputs
        if name not in self.members:
            return None
        arguments = case.as_numpy()
        returned = self._call(name, arguments)
        if not (isinstance(returned, tuple) and len(returned) == len(outputs)):
            outputs = case.op.returned  # it may leave out the `saved` ones
            got = {k: v for k, v in got.items() if param_name_of(k) not in _saved_in(case)}
        results = [returned][: len(outputs)] if len(outputs) < 2 else list(returned)
        if len(results) != len(outputs):
            raise ValueError(f"{name} gave {len(results)} results, but there are {len(outputs)}")
        pairs = [(param, arguments[param.name]) for param in case.op.inputs if param.mutated]
        wanted: dict[str, Any] = {}
        for param, result in [*zip(outputs, results, strict=True), *pairs]:
            wanted.update(entries(param, result))
        if missing := set(got) - set(wanted):
            raise ValueError(f"{name} gave nothing for {min(missing)}")
        return {label: Value.of(value.dtype, wanted[label]) for label, value in got.items()}
