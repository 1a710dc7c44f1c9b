"""The things that are tried with each call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .. import _core
from .._declaration import Declaration
from . import floats
from .cases import Case, Draws, kind_of_values, map_entries
from .hints import Hints
from .runner import FILLS, OTHER_FILLS, Finding, Refused, Runner, Setup
from .tolerance import Tolerance
from .values import Results, Value, element, exact_difference

_MEMORIES = {
    "outputs": "what an output held before the call",
    "scratch": "scratch memory that it did not write",
    "inputs": "memory outside its inputs",
}


def places_of(op: Declaration) -> list[str]:
    on_gpu = op.has_gpu and bool(op.inputs) and _core.gpu_count() > 0
    return ["cpu"] * op.has_cpu + ["cuda:0"] * on_gpu


class Probe:
    """Each method raises a Finding, or Refused."""

    def __init__(
        self,
        runner: Runner,
        hints: Hints,
        case: Case,
        draws: Draws,
        redraw: Callable[[int], Case | None],
    ) -> None:
        self.runner, self.hints, self.case, self.draws = runner, hints, case, draws
        self.tolerance_for = partial(
            Tolerance,
            case,
            redraw,
            is_ordinary=kind_of_values(draws) in floats.ORDINARY,
            extra=hints.tolerance(case.op.name),
        )
        own_results = partial(runner.results_or_none, place=places_of(case.op)[0])
        self.tolerance = self.tolerance_for(own_results, is_exact=False)
        self.is_random = False  # then no two results can be compared

    def compare(
        self,
        kind: str,
        got: Results,
        want: Results,
        sentence: str,
        tolerance: Tolerance | None = None,
    ) -> None:
        if not self.is_random and (
            difference := (tolerance or self.tolerance).difference(got, want)
        ):
            raise Finding(kind, sentence.format(*difference))

    def everywhere(self) -> Results:
        places = [p for p in places_of(self.case.op) if p == "cpu" or self.case.tensors()]
        results, refusal = {}, Refused("it has no kernel for the CPU")
        for place in places:
            try:
                results[place] = self.on(place)
            except Refused as error:
                refusal = error
        if not results:
            raise refusal
        if len(results) < len(places):
            raise Finding(
                "CPU and GPU disagree", f"Only {min(results)} takes it; the other says: {refusal}"
            )
        first, last = results[places[0]], results[places[-1]]
        self.compare("CPU and GPU disagree", first, last, "{} is {} on the CPU, but {} on the GPU.")
        if (wanted := self.hints.reference(self.case, first)) is not None:
            tolerance = self.tolerance_for(partial(self.hints.reference, got=first), is_exact=True)
            for place, got in results.items():
                sentence = f"{{}} is {{}} on {place}, but the reference gives {{}}."
                self.compare("differs from the reference", got, wanted, sentence, tolerance)
        return first

    def on(self, place: str) -> Results:
        plain = self.runner.run(self.case, Setup(place))
        try:
            self.repeat(place, plain)
            if place == "cpu":
                self.on_one_thread(plain)
                self.runner.run(
                    self.case, Setup(place, at_edge=True), "reading past the end of an input"
                )
        except Refused as error:
            raise Finding(
                "varies between runs", f"It ran once on {place}, and then said: {error}"
            ) from None
        self.in_other_layouts(place, plain)
        self.without_some_outputs(place, plain)
        self.without_some_gradients(place, plain)
        self.against_declared_twins(plain)
        if place != "cpu" and self.draws.pick("a late stream", [True, False, False]):
            self.on_late_stream(place, plain)
        return plain

    def repeat(self, place: str, plain: Results) -> None:
        refilled = self.runner.run(self.case, Setup(place, OTHER_FILLS))
        inputs = self.case.tensors()
        for label, value in plain.items():
            if label in inputs or refilled[label].shape != value.shape:
                continue
            kept_one = value.bits == FILLS["outputs"]
            kept_other = refilled[label].bits == OTHER_FILLS["outputs"]
            untouched = np.asarray((kept_one & kept_other).all(axis=-1))
            if count := np.count_nonzero(untouched):
                name, _ = element(label, untouched)
                raise Finding(
                    "leaves an output unwritten",
                    f"It never wrote {name} on {place}: {count} of {value.size} elements are left.",
                )

        differs = exact_difference if self.case.op.deterministic else self.tolerance.difference
        suspect = differs(plain, refilled)
        for _ in range(8 if suspect else 1):  # a race may show only now and then
            if difference := differs(plain, self.runner.run(self.case, Setup(place))):
                self.varies(place, difference)
                return
        for role, memory in _MEMORIES.items() if suspect else []:
            refilled = self.runner.run(self.case, Setup(place, FILLS | {role: OTHER_FILLS[role]}))
            if difference := differs(plain, refilled):
                raise Finding(
                    "reads memory that it should not",
                    f"On {place}, {difference[0]} depends on {memory}.",
                )
        if suspect:
            self.varies(place, suspect)

    def varies(self, place: str, difference: tuple[str, str, str]) -> None:
        self.is_random = not self.case.op.deterministic
        if not self.is_random:
            name, first, second = difference
            advice = "If that is meant, set the flag EXT_OP_NONDETERMINISTIC."
            raise Finding(
                "varies between runs",
                f"On {place}, {name} was {first}, and then {second}. {advice}",
            )

    def on_one_thread(self, plain: Results) -> None:
        threads = _core.get_num_threads()
        _core.set_num_threads(1)
        try:
            serial = self.runner.run(self.case, Setup("cpu"), "on one thread")
        finally:
            _core.set_num_threads(threads)
        sentence = f"{{}} is {{}} on {threads} threads, but {{}} on one."
        self.compare("varies between runs", plain, serial, sentence)

    def in_other_layouts(self, place: str, plain: Results) -> None:
        if not self.case.layouts:
            return
        try:
            laid_out = self.runner.run(self.case, Setup(place, like=plain))
        except Refused:
            return
        sentence = f"On {place}, {{}} is {{}}, but {{}} when every tensor is contiguous."
        self.compare("depends on the layout", laid_out, plain, sentence)

    def without_some_outputs(self, place: str, plain: Results) -> None:
        optional = {param.name for param in self.case.op.outputs if param.optional}
        labels = [label for label in sorted(plain) if label.partition("[")[0] in optional]
        if unwanted := [label for label in labels if self.draws.pick(f"skip {label}", [0, 1])]:
            doing = f"with {', '.join(unwanted)} unwanted"
            fewer = self.runner.run(self.case, Setup(place, unwanted=unwanted), doing)
            sentence = f"On {place}, {{}} is {{}} {doing}, but {{}} otherwise."
            self.compare("depends on which outputs are wanted", fewer, plain, sentence)

    def without_some_gradients(self, place: str, plain: Results) -> None:
        """Autograd leaves out an optional incoming gradient that would be all zeros."""
        op, arguments = self.case.op, self.case.arguments
        optional = [
            p for p in op.inputs if op.is_gradient and p.optional and p.name.endswith("_grad")
        ]
        absent = [
            p for p in optional if arguments[p.name] and self.draws.pick(f"no {p.name}", [0, 1])
        ]
        if not absent:
            return

        def zeros(_: str, value: Value) -> Value:
            return Value(value.dtype, np.zeros_like(value.bits))

        zeroed = arguments | {p.name: map_entries(p, arguments[p.name], zeros) for p in absent}
        doing = f"with {', '.join(param.name for param in absent)} absent"
        wanted = self.runner.run(Case(op, zeroed), Setup(place))
        got = self.runner.run(
            Case(op, arguments | {p.name: None for p in absent}), Setup(place), doing
        )
        # Where a derivative is not finite, zero times it is NaN, though an absent term is just 0.
        for label, value in wanted.items():
            excused = np.isnan(value.numbers()) & ~np.isfinite(plain[label].numbers())
            bits = np.where(excused[..., None], got[label].bits, value.bits)
            wanted[label] = Value(value.dtype, bits)
        sentence = f"On {place}, {{}} is {{}} {doing}, but {{}} with zeros there."
        self.compare("takes an absent gradient for more than zero", got, wanted, sentence)

    def against_declared_twins(self, plain: Results) -> None:
        """Autograd does not run the kernel for a gradient that is declared equal to another."""
        known = self.case.tensors() | plain
        for param in self.case.op.outputs:
            own, twin = plain.get(param.name), known.get(param.same_as or "")
            if own and twin and (own.shape, own.dtype) == (twin.shape, twin.dtype):
                sentence = f"{{}} is {{}}, but {param.same_as} has {{}} there."
                self.compare("is not as declared", {param.name: own}, {param.name: twin}, sentence)

    def on_late_stream(self, place: str, plain: Results) -> None:
        kind, advice = (
            "uses the wrong stream",
            "Launch on ext::stream_of(x), or ext_tensor_stream(x).",
        )
        setup, doing = Setup(place, like=plain, is_late=True), "while its stream is held up"
        try:
            late = self.runner.run(replace(self.case, layouts={}), setup, doing)
        except Refused as error:
            raise Finding(kind, f"{doing.capitalize()}, it says: {error}. {advice}") from None
        self.compare(kind, late, plain, f"{{}} is {{}} {doing}, but {{}} otherwise. {advice}")
