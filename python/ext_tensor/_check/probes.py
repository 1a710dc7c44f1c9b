"""Runs one call in many ways, all of which must give the same results.

The first is the plain call, on contiguous tensors. The others change one thing each: the device,
the bytes that memory starts with, the number of threads, the layouts, the optional outputs or the
stream.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .. import _core
from .._declaration import Declaration
from . import floats
from .cases import Case, kind_of_values
from .draws import Draws
from .hints import Hints
from .labels import map_entries, param_name_of
from .runner import FILLS, OTHER_FILLS, Finding, Refused, Runner, Setup
from .tolerance import Tolerance
from .values import Results, Value, element, exact_difference

# How a report names the memory that each entry of FILLS fills.
_MEMORY_BY_ROLE = {
    "outputs": "what an output held before the call",
    "scratch": "scratch memory that it did not write",
    "inputs": "memory outside its inputs",
}


def runnable_places(op: Declaration) -> list[str]:
    """Where the op can be checked on this machine. An op with no input stays on the CPU."""
    on_gpu = op.has_gpu and bool(op.inputs) and _core.gpu_count() > 0
    return ["cpu"] * op.has_cpu + ["cuda:0"] * on_gpu


class Probe:
    """The checks of one call. Each raises a Finding if it sees a bug.

    Their argument `plain` has the results of the plain call. For `redraw`, see Tolerance.
    """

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
        own_results = partial(runner.results_or_none, place=runnable_places(case.op)[0])
        self.tolerance = self.tolerance_for(own_results, is_exact=False)
        self.is_random = False  # set if the op rightly varies, so that results can't be compared

    def compare(
        self,
        kind: str,
        got: Results,
        want: Results,
        sentence: str,
        tolerance: Tolerance | None = None,
    ) -> None:
        """Raises a Finding if they differ. `sentence` has a {} for the element and each value."""
        if not self.is_random and (
            difference := (tolerance or self.tolerance).difference(got, want)
        ):
            raise Finding(kind, sentence.format(*difference))

    def check_all(self) -> Results:
        """Runs every check on every place, and gives the plain results. It may raise Refused."""
        places = [p for p in runnable_places(self.case.op) if p == "cpu" or self.case.tensors()]
        results, refusal = {}, Refused("it has no kernel for the CPU")
        for place in places:
            try:
                results[place] = self.check_on(place)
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

    def check_on(self, place: str) -> Results:
        """Runs the checks that concern one place, and gives the plain results there."""
        plain = self.runner.run(self.case, Setup(place))
        try:
            self.check_repeats(place, plain)
            if place == "cpu":
                self.check_one_thread(plain)
                self.runner.run(
                    self.case, Setup(place, at_edge=True), "reading past the end of an input"
                )
        except Refused as error:
            raise Finding(
                "varies between runs", f"It ran once on {place}, and then said: {error}"
            ) from None
        self.check_layouts(place, plain)
        self.check_skipped_outputs(place, plain)
        self.check_absent_gradients(place, plain)
        self.check_equal_gradients(plain)
        if place != "cpu" and self.draws.pick("a late stream", [True, False, False]):
            self.check_stream(place, plain)
        return plain

    def check_repeats(self, place: str, plain: Results) -> None:
        """Repeats the call, on memory that starts with other bytes and with the same.

        An output element that keeps its starting bytes both times was never written. A result that
        follows the starting bytes has read them. One that varies even with the same bytes is not
        deterministic.
        """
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
        refill_difference = differs(plain, refilled)
        for _ in range(8 if refill_difference else 1):  # a race may show only now and then
            if difference := differs(plain, self.runner.run(self.case, Setup(place))):
                self.note_variation(place, difference)
                return
        # The starting bytes matter, so each kind of memory is refilled alone, to find which.
        for role, memory in _MEMORY_BY_ROLE.items() if refill_difference else []:
            refilled = self.runner.run(self.case, Setup(place, FILLS | {role: OTHER_FILLS[role]}))
            if difference := differs(plain, refilled):
                raise Finding(
                    "reads memory that it should not",
                    f"On {place}, {difference[0]} depends on {memory}.",
                )
        if refill_difference:
            self.note_variation(place, refill_difference)

    def note_variation(self, place: str, difference: tuple[str, str, str]) -> None:
        """Results that vary are a Finding, unless the op is declared nondeterministic."""
        self.is_random = not self.case.op.deterministic
        if not self.is_random:
            name, first, second = difference
            advice = "If that is meant, set the flag EXT_OP_NONDETERMINISTIC."
            raise Finding(
                "varies between runs",
                f"On {place}, {name} was {first}, and then {second}. {advice}",
            )

    def check_one_thread(self, plain: Results) -> None:
        threads = _core.get_num_threads()
        _core.set_num_threads(1)
        try:
            serial = self.runner.run(self.case, Setup("cpu"), "on one thread")
        finally:
            _core.set_num_threads(threads)
        sentence = f"{{}} is {{}} on {threads} threads, but {{}} on one."
        self.compare("varies between runs", plain, serial, sentence)

    def check_layouts(self, place: str, plain: Results) -> None:
        if not self.case.layouts:
            return
        try:
            laid_out = self.runner.run(self.case, Setup(place, outputs_like=plain))
        except Refused:
            return
        sentence = f"On {place}, {{}} is {{}}, but {{}} when every tensor is contiguous."
        self.compare("depends on the layout", laid_out, plain, sentence)

    def check_skipped_outputs(self, place: str, plain: Results) -> None:
        """Skipping some optional outputs must not change the others."""
        optional = {param.name for param in self.case.op.outputs if param.optional}
        labels = [label for label in sorted(plain) if param_name_of(label) in optional]
        if unwanted := [label for label in labels if self.draws.pick(f"skip {label}", [0, 1])]:
            doing = f"with {', '.join(unwanted)} unwanted"
            fewer = self.runner.run(self.case, Setup(place, unwanted=unwanted), doing)
            sentence = f"On {place}, {{}} is {{}} {doing}, but {{}} otherwise."
            self.compare("depends on which outputs are wanted", fewer, plain, sentence)

    def check_absent_gradients(self, place: str, plain: Results) -> None:
        """An absent incoming gradient must act as zeros, since autograd leaves zeros out."""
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
            is_exempt = np.isnan(value.numbers()) & ~np.isfinite(plain[label].numbers())
            bits = np.where(is_exempt[..., None], got[label].bits, value.bits)
            wanted[label] = Value(value.dtype, bits)
        sentence = f"On {place}, {{}} is {{}} {doing}, but {{}} with zeros there."
        self.compare("takes an absent gradient for more than zero", got, wanted, sentence)

    def check_equal_gradients(self, plain: Results) -> None:
        """A gradient that is declared equal to another must be, as autograd may use the other."""
        known = self.case.tensors() | plain
        for param in self.case.op.outputs:
            own, other = plain.get(param.name), known.get(param.same_as or "")
            if own and other and (own.shape, own.dtype) == (other.shape, other.dtype):
                sentence = f"{{}} is {{}}, but {param.same_as} has {{}} there."
                self.compare("is not as declared", {param.name: own}, {param.name: other}, sentence)

    def check_stream(self, place: str, plain: Results) -> None:
        """The results must not change if the stream is delayed; see delayed_stream.py."""
        kind, advice = (
            "uses the wrong stream",
            "Launch on ext::stream_of(x), or ext_tensor_stream(x).",
        )
        setup, doing = (
            Setup(place, outputs_like=plain, is_delayed=True),
            "while its stream is held up",
        )
        try:
            late = self.runner.run(replace(self.case, layouts={}), setup, doing)
        except Refused as error:
            raise Finding(kind, f"{doing.capitalize()}, it says: {error}. {advice}") from None
        self.compare(kind, late, plain, f"{{}} is {{}} {doing}, but {{}} otherwise. {advice}")
