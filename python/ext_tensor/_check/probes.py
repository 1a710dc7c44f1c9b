"""The things that are tried with each call."""

import numpy as np

from .. import _core
from .._declaration import Declaration
from .cases import Case, Draws
from .hints import Hints
from .runner import FILLS, OTHER_FILLS, Finding, Refused, Results, Runner, Setup
from .values import EPSILONS, EXACTLY, Tolerance, element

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

    def __init__(self, runner: Runner, hints: Hints, case: Case, draws: Draws) -> None:
        self.runner, self.hints, self.case, self.draws = runner, hints, case, draws
        sums = not case.op.pointwise or case.op.name.endswith("_grad")
        has_floats = any(p.kind == "float" for p in case.op.params) or any(
            value.dtype in EPSILONS for value in case.tensors().values()
        )
        self.tolerance = Tolerance(sums * case.size, hints.tolerance(case.op.name), has_floats)
        self.is_random = False  # then no two results can be compared

    def compare(self, kind: str, got: Results, want: Results, sentence: str) -> None:
        if not self.is_random and (difference := self.tolerance.difference(got, want)):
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
            for place, got in results.items():
                sentence = f"{{}} is {{}} on {place}, but the reference gives {{}}."
                self.compare("differs from the reference", got, wanted, sentence)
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

        same = EXACTLY if self.case.op.deterministic else self.tolerance
        suspect = same.difference(plain, refilled)
        for _ in range(8 if suspect else 1):  # a race may show only now and then
            if difference := same.difference(plain, self.runner.run(self.case, Setup(place))):
                self.varies(place, difference)
                return
        for role, memory in _MEMORIES.items() if suspect else []:
            refilled = self.runner.run(self.case, Setup(place, FILLS | {role: OTHER_FILLS[role]}))
            if difference := same.difference(plain, refilled):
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
