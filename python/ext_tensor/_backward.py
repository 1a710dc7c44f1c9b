"""Plans the backward of an op from the declaration of its gradient, for every framework.

A call is seen as one flat list of *entries*: its arguments and then its results, with lists spread
out, and with None for a tensor that is absent. A plan says by position which entries the forward
must keep, and how the op `f_grad` is called on them. Working that out takes longer than a small op,
so it is done once for each kind of call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

from ._declaration import Declaration, Param, as_out

Place = int | list[int]  # the position of a param's entry, or those of a list's
Wanted = list[bool | list[bool]]  # by output: whether it is wanted, or that for each entry


def spread(values: Sequence[Any], lists: Sequence[int]) -> tuple[list[Any], tuple[int, ...]]:
    """The entries of the values, and the lengths of those at `lists`."""
    entries = list(values)
    for i in reversed(lists):
        entries[i : i + 1] = values[i] or ()
    return entries, tuple([len(values[i] or ()) for i in lists])


def places_of(params: Sequence[Param], lengths: Sequence[int]) -> list[Place]:
    numbers, rest = count(), iter(lengths)
    return [list(islice(numbers, next(rest))) if p.is_list else next(numbers) for p in params]


def gathered(entries: Sequence[Any], places: Sequence[Place]) -> list[Any]:
    """The opposite of `spread`."""
    return [entries[at] if isinstance(at, int) else [entries[i] for i in at] for at in places]


def _positions(place: Place) -> list[int]:
    return [place] if isinstance(place, int) else place


@dataclass(eq=False)
class Plan:
    """An *incoming* gradient is that of a result. Those are counted among the results alone."""

    tracked: list[int]  # the inputs that get a gradient
    constant: list[int]  # the results that have none: they are `nograd` or `saved`
    refusals: dict[int, str] = field(default_factory=dict)  # by incoming gradient that it can't use

    read: list[int] = field(default_factory=list)  # tensors to keep
    unread: list[int] = field(default_factory=list)  # tensors of which to keep the shape and dtype
    plain: list[int] = field(default_factory=list)  # numbers, strings and None

    # The incoming gradients that the op takes: for each of its params, those of the entries, and
    # whether it may be absent.
    taken: list[tuple[list[int], bool]] = field(default_factory=list)
    # Among the three kinds of kept entries, and then the incoming gradients. None if all that is
    # tracked gets an incoming gradient as it is, so that there is nothing to call.
    arguments: list[Place] | None = None
    wanted: Wanted = field(default_factory=list)
    # By tracked entry: an output of the gradient and its entry, or None and an incoming gradient.
    picks: list[tuple[int | None, int | None]] = field(default_factory=list)

    @cached_property
    def out(self) -> Any:
        """`wanted`, as the `out=` of a call."""
        return as_out(self.wanted)

    def gradients(
        self,
        kept: list[Any],
        incoming: Sequence[Any],
        zeros: Callable[[int], Any],
        call: Callable[[list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """One for each tracked entry. None, there and in `incoming`, is a gradient of zero.

        `kept` holds the read, unread and plain entries, in that order. `zeros` makes an incoming
        gradient, and `call` runs the op `f_grad` and gives a value for each of its outputs.
        """
        missing = 0
        for index, each in enumerate(incoming):
            if each is None:
                missing += 1
            elif index in self.refusals:
                raise RuntimeError(self.refusals[index])
        if missing == len(incoming):
            return [None] * len(self.tracked)
        results: Any = None
        if self.arguments is not None:
            given = self._filled(incoming, zeros) if missing else incoming
            arguments = gathered([*kept, *given], self.arguments)
            if missing:  # a list that is absent has only None in it
                arguments = [None if _is_all_none(each) else each for each in arguments]
            results = call(arguments)
        found = []
        for output, entry in self.picks:
            source = incoming if output is None else results[output]
            found.append(source if entry is None else source[entry])
        return found

    def _filled(self, incoming: Sequence[Any], zeros: Callable[[int], Any]) -> list[Any]:
        filled = list(incoming)
        for indices, is_optional in self.taken:
            missing = [index for index in indices if filled[index] is None]
            for index in () if is_optional and missing == indices else missing:
                filled[index] = zeros(index)
        return filled


def _is_all_none(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(entry is None for entry in value)


class _Layout(NamedTuple):
    """Where each param stands, given the lengths of the lists."""

    places: dict[str, Place]
    first_result: int
    choices: list[int]
    # For each gradient that is declared equal to another: the entries that the two are of.
    twins: dict[str, tuple[int, int]]


class Planner:
    """`untrack` is how a framework's user asks for no gradient, as in "detach {}"."""

    def __init__(self, op: Declaration, gradient: Declaration | None, untrack: str) -> None:
        self.op, self.gradient, self._untrack = op, None if op.is_gradient else gradient, untrack
        self._layout = lru_cache(maxsize=256)(self._make_layout)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    def plan(
        self,
        entries: Sequence[Any],
        lengths: tuple[int, ...],
        is_tensor: tuple[bool, ...],
        needs_gradient: tuple[bool, ...],
        are_alike: Callable[[Any, Any], bool],
    ) -> Plan:
        """`lengths` has those of the lists, and the two after it go by entry. `are_alike` tells
        whether two tensors can share a gradient, by their shape, dtype and device."""
        layout = self._layout(lengths)
        choices = tuple(map(entries.__getitem__, layout.choices))
        alike: tuple[bool, ...] = ()
        for a, b in layout.twins.values():
            alike += (is_tensor[a] and is_tensor[b] and are_alike(entries[a], entries[b]),)
        return self._plan(lengths, is_tensor, needs_gradient, choices, alike)

    def may_keep(self, input_name: str) -> bool:
        """Whether any call's gradient reads the values of an input."""
        inputs = self.gradient.inputs if self.gradient else ()
        return any(param.name == input_name and not param.shape_only for param in inputs)

    def _make_layout(self, lengths: tuple[int, ...]) -> _Layout:
        op = self.op
        places = dict(zip([p.name for p in op.params], places_of(op.params, lengths), strict=True))

        def positions(params: list[Param]) -> list[int]:
            return [at for param in params for at in _positions(places[param.name])]

        def entry_of(gradient_name: str) -> int:
            return _positions(places[gradient_name.removesuffix("_grad")])[0]

        return _Layout(
            places,
            len(positions(op.arguments)),
            positions([param for param in op.params if param.kind == "choice"]),
            {
                param.name: (entry_of(param.name), entry_of(param.same_as))
                for param in (self.gradient.outputs if self.gradient else ())
                if param.same_as and param.same_as not in places
            },
        )

    def _make_plan(
        self,
        lengths: tuple[int, ...],
        is_tensor: tuple[bool, ...],
        needs_gradient: tuple[bool, ...],
        choices: tuple[str, ...],
        alike: tuple[bool, ...],
    ) -> Plan:
        layout = self._layout(lengths)
        tracked = [
            (param, entry, at)
            for param in self.op.inputs
            for entry, at in enumerate(_positions(layout.places[param.name]))
            if needs_gradient[at] and not param.shape_only
        ]
        plan = Plan([at for _, _, at in tracked], [])
        refusal = self.refusal([param.name for param, _, _ in tracked])
        for output in self.op.outputs:
            indices = [at - layout.first_result for at in _positions(layout.places[output.name])]
            if output.nograd or output.saved:
                plan.constant += indices
            elif why := refusal or self.refusal_of_output(output):
                plan.refusals |= dict.fromkeys(indices, why)
        if not refusal:
            handed_on = {name for name, same in zip(layout.twins, alike, strict=True) if same}
            if self._plan_results(plan, layout, tracked, handed_on):
                self._plan_call(
                    plan, layout, is_tensor, dict(zip(layout.choices, choices, strict=True))
                )
        return plan

    def refusal(self, tracked: list[str]) -> str | None:
        """Why there is no gradient for those inputs, if there is none."""
        op, gradient = self.op, self.gradient
        if op.is_gradient:
            return f"{op.name} is a gradient, and ops have no second derivative"
        if gradient is None:
            return f"{op.name} has no gradient, as its library has no op {op.name}_grad"
        given = [param.name for param in gradient.outputs]
        for name in tracked:
            if f"{name}_grad" not in given:
                return (
                    f"{op.name} has no gradient for {name}, which requires one; "
                    f"{self._untrack.format('it')}, or give {gradient.name} the output {name}_grad"
                )
        return None

    def refusal_of_output(self, output: Param) -> str | None:
        """Why an output's gradient would be dropped, if it would."""
        assert self.gradient
        name, wanted = output.name, output.name + "_grad"
        if any(param.name == wanted and not param.shape_only for param in self.gradient.inputs):
            return None
        return (
            f"{self.op.name} has no gradient through its output {name}, as {self.gradient.name} "
            f"takes no {wanted}; give it that input, declare {name} nograd or saved, or "
            f"{self._untrack.format(name)}"
        )

    def _plan_results(
        self,
        plan: Plan,
        layout: _Layout,
        tracked: list[tuple[Param, int, int]],
        handed_on: set[str],
    ) -> bool:
        """Finds where each tracked entry's gradient comes from. True if the op must be called."""
        assert self.gradient
        outputs = self.gradient.outputs
        names = [param.name for param in outputs]
        for param, entry, _ in tracked:
            source = outputs[names.index(param.name + "_grad")]
            name = source.same_as if source.name in handed_on else source.name
            if name in names:
                plan.picks.append((names.index(name), entry if param.is_list else None))
            else:
                plan.picks.append((None, layout.twins[source.name][1] - layout.first_result))
        for i, output in enumerate(outputs):
            entries = _positions(layout.places[output.name.removesuffix("_grad")])
            marks = [(i, k if output.is_list else None) in plan.picks for k in range(len(entries))]
            plan.wanted.append(not output.optional or (any(marks) and (all(marks) or marks)))
        return any(output is not None for output, _ in plan.picks)

    def _plan_call(
        self, plan: Plan, layout: _Layout, is_tensor: tuple[bool, ...], choice_at: dict[int, str]
    ) -> None:
        assert self.gradient
        params, places = self.gradient.arguments, layout.places
        wanted = dict(zip([p.name for p in self.gradient.outputs], plan.wanted, strict=True))
        for output in self.gradient.outputs:  # a copy needs its original computed
            if output.same_as in wanted and wanted[output.name] and not self.gradient.pointwise:
                wanted[output.same_as] = True

        def is_read(param: Param, entry: int) -> bool:
            if param.read_if:
                chosen = [choice_at[at] for at in _positions(places[param.read_if])]
                choice = chosen[entry if len(chosen) > 1 else 0]
                return choice.lower() in map(str.lower, param.readers)
            return any(map(wanted.get, param.readers)) if param.readers else not param.shape_only

        for param in params:
            for entry, at in enumerate(_positions(places.get(param.name, []))):
                if param.kind != "input" or not is_tensor[at]:
                    plan.plain.append(at)
                else:
                    (plan.read if is_read(param, entry) else plan.unread).append(at)
        kept = {at: i for i, at in enumerate(plan.read + plan.unread + plan.plain)}

        plan.arguments = []
        for param in params:
            if param.name in places:
                found = [kept[at] for at in _positions(places[param.name])]
            else:
                of_output = _positions(places[param.name.removesuffix("_grad")])
                indices = [at - layout.first_result for at in of_output]
                plan.taken.append((indices, param.optional))
                found = [len(kept) + index for index in indices]
            plan.arguments.append(found if param.is_list else found[0])
