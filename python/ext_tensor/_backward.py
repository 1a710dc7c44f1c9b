"""Plans the backward of an op from the declaration of its gradient, for every framework.

A call is seen as one flat list of *entries*: its arguments and then its results, with lists spread
out, and with None for a tensor that is absent. A plan says by position which entries the forward
must keep, and how the op `f_grad` is called on them. Working that out takes longer than a small op,
so it is done once for each kind of call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ._declaration import Declaration, Param, as_out

Place = int | slice  # where a param's entry is, or a list's entries are
Getter = Callable[[Sequence[Any]], Sequence[Any]]
Wanted = list[bool | list[bool]]  # by output: whether it is wanted, or that for each entry


def spread(values: Sequence[Any], lists: Sequence[int]) -> tuple[list[Any], tuple[int, ...]]:
    """The entries of the values, and the lengths of those at `lists`."""
    entries = list(values)
    for i in reversed(lists):
        entries[i : i + 1] = values[i] or ()
    return entries, tuple([len(values[i] or ()) for i in lists])


def places_of(params: Sequence[Param], lengths: Sequence[int]) -> list[Place]:
    places: list[Place] = []
    start, rest = 0, iter(lengths)
    for param in params:
        stop = start + (next(rest) if param.is_list else 1)
        places.append(slice(start, stop) if param.is_list else start)
        start = stop
    return places


def gathered(entries: list[Any], places: Sequence[Place]) -> list[Any]:
    """The opposite of `spread`."""
    return [entries[at] for at in places]


def getter_of(places: Sequence[Place]) -> Getter:
    """`gathered`, made ready for those places, which is several times as fast."""
    if len(places) > 1:
        return itemgetter(*places)
    return lambda entries: [entries[at] for at in places]


def positions(place: Place) -> range:
    return range(place, place + 1) if isinstance(place, int) else range(place.start, place.stop)


def takes_gradient_of(gradient: Declaration | None, output: Param) -> bool:
    """If `f_grad` does not, that output's share of the gradient would be dropped."""
    inputs = gradient.inputs if gradient else ()
    return any(param.name == output.name + "_grad" and not param.shape_only for param in inputs)


@dataclass(eq=False)
class Plan:
    """An *incoming* gradient is that of a result. Those are counted among the results alone."""

    entry_count: int
    first_result: int  # which is also how many entries the arguments have
    tracked: list[int]  # the inputs that get a gradient
    constant: list[int]  # the results that have none: they are `nograd` or `saved`
    refusals: dict[int, str] = field(default_factory=dict)  # by incoming gradient that it can't use

    read: list[int] = field(default_factory=list)  # tensors to keep
    unread: list[int] = field(default_factory=list)  # tensors of which to keep the shape and dtype
    plain: list[int] = field(default_factory=list)  # numbers, strings and None

    # The incoming gradients that the op takes: for each of its params, those of the entries, and
    # whether it may be absent.
    taken: list[tuple[list[int], bool]] = field(default_factory=list)
    # Its arguments, among the entries and then the incoming gradients. None if all that is tracked
    # gets an incoming gradient as it is, so that there is nothing to call.
    arguments: list[Place] | None = None
    wanted: Wanted = field(default_factory=list)
    # Each tracked entry, the output of `f_grad` that is its gradient, and the position in that if
    # it is a list. An output of None stands for the list of the incoming gradients.
    picks: list[tuple[int, int | None, int | None]] = field(default_factory=list)

    @cached_property
    def out(self) -> Any:
        """`wanted`, as the `out=` of a call."""
        return None if all(each is True for each in self.wanted) else as_out(self.wanted)

    @cached_property
    def released(self) -> list[int]:
        """The entries that are neither unread nor plain."""
        held = {*self.unread, *self.plain}
        return [at for at in range(self.entry_count) if at not in held]

    @cached_property
    def always_taken(self) -> list[int]:
        """The incoming gradients that the op takes, if a backward that has them all need only call
        it and pick from its results. For any other plan this is empty."""
        if self.refusals or any(output is None for _, output, _ in self.picks):
            return []
        return [index for indices, _ in self.taken for index in indices]

    @cached_property
    def tracked_among(self) -> Getter:
        return getter_of(self.tracked)

    @cached_property
    def read_among(self) -> Getter:
        return getter_of(self.read)

    @cached_property
    def arguments_among(self) -> Getter:
        return getter_of(self.arguments or ())

    def picked_from(self, returned: Any) -> list[Any]:
        """The tracked entries' gradients, from what `f_grad` returned. See `always_taken`."""
        results: Any = (returned,) if len(self.wanted) == 1 else returned
        return [results[i] if k is None else results[i][k] for _, i, k in self.picks]

    def gradients(
        self,
        entries: list[Any],
        incoming: Sequence[Any],
        zeros: Callable[[int], Any],
        call: Callable[[list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """One for each entry of the arguments. None, there and in `incoming`, stands for zero.

        Of `entries`, only the read, unread and plain ones are used. `zeros` makes an incoming
        gradient, and `call` runs the op `f_grad` and gives a value for each of its outputs.
        """
        found: list[Any] = [None] * self.first_result
        missing = 0
        for index, each in enumerate(incoming):
            if each is None:
                missing += 1
            elif index in self.refusals:
                raise RuntimeError(self.refusals[index])
        if missing == len(incoming):
            return found
        results: Any = None
        if self.arguments is not None:
            given = self._filled(incoming, zeros) if missing else incoming
            arguments = gathered([*entries, *given], self.arguments)
            if missing:  # a list that is absent has only None in it
                arguments = [None if _is_all_none(each) else each for each in arguments]
            results = call(arguments)
        for at, output, position in self.picks:
            source = incoming if output is None else results[output]
            found[at] = source if position is None else source[position]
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
    """`tensor_type` is a framework's, and `are_alike` tells whether two of its tensors can share a
    gradient, by their shape, dtype and device. `untrack` is how its user asks for no gradient, as
    in "detach {}"."""

    def __init__(
        self,
        op: Declaration,
        gradient: Declaration | None,
        tensor_type: type,
        are_alike: Callable[[Any, Any], bool],
        untrack: str,
    ) -> None:
        self.op, self.gradient = op, None if op.is_gradient else gradient
        self._tensor_type, self._are_alike, self._untrack = tensor_type, are_alike, untrack
        gradients = self.gradient.outputs if self.gradient else ()
        names = {param.name for param in op.params}
        # An incoming gradient is handed on only to an input of its own shape.
        self.looks_at_shapes = any(p.same_as and p.same_as not in names for p in gradients)
        self._layout = lru_cache(maxsize=256)(self._make_layout)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    def plan(
        self, entries: Sequence[Any], lengths: tuple[int, ...], needs_gradient: tuple[bool, ...]
    ) -> Plan:
        """`lengths` has those of the lists, and `needs_gradient` goes by entry."""
        layout = self._layout(lengths)
        choices = tuple(map(entries.__getitem__, layout.choices)) if layout.choices else ()
        alike: tuple[bool, ...] = ()
        for at, other in layout.twins.values():
            a, b, tensor = entries[at], entries[other], self._tensor_type
            alike += (isinstance(a, tensor) and isinstance(b, tensor) and self._are_alike(a, b),)
        return self._plan(lengths, tuple(map(type, entries)), needs_gradient, choices, alike)

    def may_keep(self, input_name: str) -> bool:
        """Whether any call's gradient reads the values of an input."""
        inputs = self.gradient.inputs if self.gradient else ()
        return any(param.name == input_name and not param.shape_only for param in inputs)

    def _make_layout(self, lengths: tuple[int, ...]) -> _Layout:
        op = self.op
        places = dict(zip([p.name for p in op.params], places_of(op.params, lengths), strict=True))

        def entries_of(params: list[Param]) -> list[int]:
            return [at for param in params for at in positions(places[param.name])]

        def entry_of(gradient_name: str) -> int:
            return positions(places[gradient_name.removesuffix("_grad")])[0]

        return _Layout(
            places,
            len(entries_of(op.arguments)),
            entries_of([param for param in op.params if param.kind == "choice"]),
            {
                param.name: (entry_of(param.name), entry_of(param.same_as))
                for param in (self.gradient.outputs if self.gradient else ())
                if param.same_as and param.same_as not in places
            },
        )

    def _make_plan(
        self,
        lengths: tuple[int, ...],
        types: tuple[type, ...],
        needs_gradient: tuple[bool, ...],
        choices: tuple[str, ...],
        alike: tuple[bool, ...],
    ) -> Plan:
        layout = self._layout(lengths)
        tracked = [
            (param, entry, at)
            for param in self.op.inputs
            for entry, at in enumerate(positions(layout.places[param.name]))
            if needs_gradient[at] and not param.shape_only
        ]
        plan = Plan(len(types), layout.first_result, [at for _, _, at in tracked], [])
        refusal = self.refusal([param.name for param, _, _ in tracked])
        for output in self.op.outputs:
            indices = [at - layout.first_result for at in positions(layout.places[output.name])]
            if output.nograd or output.saved:
                plan.constant += indices
            elif refusal or not takes_gradient_of(self.gradient, output):
                plan.refusals |= dict.fromkeys(indices, refusal or self._refusal_of_output(output))
        if not refusal:
            handed_on = {name for name, same in zip(layout.twins, alike, strict=True) if same}
            if self._plan_results(plan, layout, tracked, handed_on):
                choice_at = dict(zip(layout.choices, choices, strict=True))
                self._plan_call(plan, layout, types, choice_at)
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

    def _refusal_of_output(self, output: Param) -> str:
        op, name = self.op.name, output.name
        return (
            f"{op} has no gradient through its output {name}, as {op}_grad takes no {name}_grad; "
            f"give it that input, declare {name} nograd or saved, or {self._untrack.format(name)}"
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
        for param, entry, at in tracked:
            source = outputs[names.index(param.name + "_grad")]
            name = source.same_as if source.name in handed_on else source.name
            if name in names:
                plan.picks.append((at, names.index(name), entry if param.is_list else None))
            else:
                plan.picks.append((at, None, layout.twins[source.name][1] - layout.first_result))
        used = {(output, position) for _, output, position in plan.picks}
        for i, output in enumerate(outputs):
            entries = positions(layout.places[output.name.removesuffix("_grad")])
            marks = [(i, k if output.is_list else None) in used for k in range(len(entries))]
            plan.wanted.append(not output.optional or (any(marks) and (all(marks) or marks)))
        return any(output is not None for output, _ in used)

    def _plan_call(
        self, plan: Plan, layout: _Layout, types: tuple[type, ...], choice_at: dict[int, str]
    ) -> None:
        assert self.gradient
        params, places = self.gradient.arguments, layout.places
        wanted = dict(zip([p.name for p in self.gradient.outputs], plan.wanted, strict=True))
        for output in self.gradient.outputs:  # a copy needs its original computed
            if output.same_as in wanted and wanted[output.name] and not self.gradient.pointwise:
                wanted[output.same_as] = True

        def is_read(param: Param, entry: int) -> bool:
            if param.read_if:
                chosen = [choice_at[at] for at in positions(places[param.read_if])]
                choice = chosen[entry if len(chosen) > 1 else 0]
                return choice.lower() in map(str.lower, param.readers)
            return any(map(wanted.get, param.readers)) if param.readers else not param.shape_only

        plan.arguments = []
        for param in params:
            if param.name in places:
                plan.arguments.append(places[param.name])
                for entry, at in enumerate(positions(places[param.name])):
                    if param.kind != "input" or not issubclass(types[at], self._tensor_type):
                        plan.plain.append(at)
                    else:
                        (plan.read if is_read(param, entry) else plan.unread).append(at)
            else:
                of_output = positions(places[param.name.removesuffix("_grad")])
                plan.taken.append(([at - plan.first_result for at in of_output], param.optional))
                start = len(types) + of_output.start - plan.first_result
                stop = start + len(of_output)
                plan.arguments.append(slice(start, stop) if param.is_list else start)
