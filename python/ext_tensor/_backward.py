"""Plans the backward of an op from the declaration of its gradient, for PyTorch, JAX and Paddle.

A call is seen as one flat list of *entries*: its arguments and then its results, with each list
spread out, and with None for a tensor that is absent. An *incoming* gradient is that of a result.
For `y = f(xs, w, eps)` with two tensors in xs:

    position    0      1      2    3      4     5
    entries     xs[0]  xs[1]  w    eps    y
    incoming                                    y_grad

A *plan* says, by those positions, which entries the forward must keep and how the op `f_grad` is
called on them. Making one takes longer than a small op does, so plans are cached.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ._declaration import Declaration, Param, as_out

Location = int | slice  # the position of a param's entry, or the positions of a list's entries
Getter = Callable[[Sequence[Any]], Sequence[Any]]
Wanted = list[bool | list[bool]]  # by output: whether it is wanted, or that for each entry


def spread(values: Sequence[Any], lists: Sequence[int]) -> tuple[list[Any], tuple[int, ...]]:
    """Flattens values into entries. `lists` has the indices of the values that are lists, whose
    lengths are returned too."""
    entries = list(values)
    for i in reversed(lists):
        entries[i : i + 1] = values[i] or ()
    return entries, tuple([len(values[i] or ()) for i in lists])


def locations_of(params: Sequence[Param], lengths: Sequence[int]) -> list[Location]:
    """Where each param's entries are, given the length of each param that is a list."""
    locations: list[Location] = []
    start, rest = 0, iter(lengths)
    for param in params:
        stop = start + (next(rest) if param.is_list else 1)
        locations.append(slice(start, stop) if param.is_list else start)
        start = stop
    return locations


def gathered(entries: list[Any], locations: Sequence[Location]) -> list[Any]:
    """The opposite of `spread`: a value, or a list, from each location."""
    return [entries[at] for at in locations]


def getter_of(locations: Sequence[Location]) -> Getter:
    """A function that does `gathered` for these locations, several times as fast."""
    if len(locations) > 1:
        return itemgetter(*locations)
    return lambda entries: [entries[at] for at in locations]


def positions(location: Location) -> range:
    """The positions that a location covers."""
    return (
        range(location, location + 1)
        if isinstance(location, int)
        else range(location.start, location.stop)
    )


def takes_gradient_of(gradient: Declaration | None, output: Param) -> bool:
    """Whether `f_grad` reads the incoming gradient of an output. If it does not, a backward through
    that output must be refused, or its share of the gradient would be dropped."""
    inputs = gradient.inputs if gradient else ()
    return any(param.name == output.name + "_grad" and not param.shape_only for param in inputs)


@dataclass(eq=False)
class Plan:
    """The backward of one kind of call. An entry is given by its position among all entries. A
    result, or its incoming gradient, is given by its index among the results alone."""

    entry_count: int
    first_result: int  # its position, which is also how many entries the arguments have
    tracked: list[int]  # the entries that need a gradient
    constant: list[int]  # the results that have no gradient, as they are `nograd` or `saved`
    # The results whose incoming gradient can't be used, each with the error to raise if one comes.
    refusals: dict[int, str] = field(default_factory=dict)

    # The entries that `f_grad` takes, by what must be kept of them.
    read: list[int] = field(default_factory=list)  # tensors whose values it reads
    unread: list[int] = field(default_factory=list)  # tensors that give only a shape and a dtype
    plain: list[int] = field(default_factory=list)  # numbers, strings and None

    # For each `<output>_grad` that `f_grad` takes: its incoming gradients, and if it is optional.
    taken: list[tuple[list[int], bool]] = field(default_factory=list)
    # Where each argument of `f_grad` is, in the entries followed by the incoming gradients. None if
    # there is nothing to call, as every tracked entry gets an incoming gradient unchanged.
    arguments: list[Location] | None = None
    wanted: Wanted = field(default_factory=list)  # of the outputs of `f_grad`
    # Where each tracked entry's gradient is found: (the entry, an output of `f_grad`, the index in
    # that output if it is a list). An output of None stands for the list of incoming gradients.
    picks: list[tuple[int, int | None, int | None]] = field(default_factory=list)

    @cached_property
    def out(self) -> Any:
        """`wanted`, as the `out=` of a call."""
        return None if all(each is True for each in self.wanted) else as_out(self.wanted)

    @cached_property
    def released(self) -> list[int]:
        """The entries that a node sets to None in its own list: all but the unread and plain ones.
        It keeps the read ones through its framework."""
        held = {*self.unread, *self.plain}
        return [at for at in range(self.entry_count) if at not in held]

    @cached_property
    def always_taken(self) -> list[int]:
        """The incoming gradients that `f_grad` takes, if the plan allows a short cut: when all of
        them are there, call `f_grad` and use `picked_from`. Otherwise this is empty."""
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
        """The gradient of each tracked entry, from what `f_grad` returned. See `always_taken`."""
        results: Any = (returned,) if len(self.wanted) == 1 else returned
        return [results[i] if k is None else results[i][k] for _, i, k in self.picks]

    def gradients(
        self,
        entries: list[Any],
        incoming: Sequence[Any],
        zeros: Callable[[int], Any],
        call: Callable[[list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """Runs the backward, and returns a gradient for each entry of the arguments.

        None, there and in `incoming`, stands for zero. Of `entries`, only the read, unread and
        plain ones are used. `zeros(index)` makes an incoming gradient of zeros. `call` runs the op
        `f_grad`, and returns a value for each of its outputs.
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
            given = self._with_zeros(incoming, zeros) if missing else incoming
            arguments = gathered([*entries, *given], self.arguments)
            if missing:  # a list of nothing but None is passed as absent
                arguments = [None if _is_all_none(each) else each for each in arguments]
            results = call(arguments)
        for at, output, position in self.picks:
            source = incoming if output is None else results[output]
            found[at] = source if position is None else source[position]
        return found

    def _with_zeros(self, incoming: Sequence[Any], zeros: Callable[[int], Any]) -> list[Any]:
        """Puts zeros for each missing gradient that `f_grad` takes. An optional param whose entries
        are all missing is left absent."""
        filled = list(incoming)
        for indices, is_optional in self.taken:
            missing = [index for index in indices if filled[index] is None]
            for index in () if is_optional and missing == indices else missing:
                filled[index] = zeros(index)
        return filled


def _is_all_none(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(entry is None for entry in value)


class _Positions(NamedTuple):
    """Where things are among the entries, for given lengths of the lists."""

    locations: dict[str, Location]  # by param
    first_result: int
    choices: list[int]  # the entries of choice attributes, on which a `read if` depends
    # For each output of `f_grad` that is declared equal to another gradient, as x_grad is to z_grad
    # in an addition: the entries that the two are gradients of.
    same_gradients: dict[str, tuple[int, int]]


class Planner:
    """Makes and caches the plans of one op, for one framework.

    `tensor_type` is the framework's class of tensors. `are_alike` tells whether two tensors can
    share one gradient, by their shape, dtype and device. `untrack` tells a user how to ask for no
    gradient, as in "detach {}".
    """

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
        # Whether plans depend on shapes: an input can share a gradient only if their shapes agree.
        self.looks_at_shapes = any(p.same_as and p.same_as not in names for p in gradients)
        # A model needs only a few of each, so these sizes just bound the memory.
        self._positions = lru_cache(maxsize=256)(self._find_positions)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    def plan(
        self, entries: Sequence[Any], lengths: tuple[int, ...], needs_gradient: tuple[bool, ...]
    ) -> Plan:
        """The plan for a call. `lengths` has the length of each list, and `needs_gradient` has a
        flag for each entry."""
        where = self._positions(lengths)
        choices = tuple(map(entries.__getitem__, where.choices)) if where.choices else ()
        alike: tuple[bool, ...] = ()
        for at, other in where.same_gradients.values():
            a, b, tensor = entries[at], entries[other], self._tensor_type
            alike += (isinstance(a, tensor) and isinstance(b, tensor) and self._are_alike(a, b),)
        return self._plan(lengths, tuple(map(type, entries)), needs_gradient, choices, alike)

    def may_keep(self, input_name: str) -> bool:
        """Whether the backward of some call reads the values of this input."""
        inputs = self.gradient.inputs if self.gradient else ()
        return any(param.name == input_name and not param.shape_only for param in inputs)

    def _find_positions(self, lengths: tuple[int, ...]) -> _Positions:
        op = self.op
        locations = dict(
            zip([p.name for p in op.params], locations_of(op.params, lengths), strict=True)
        )

        def entries_of(params: list[Param]) -> list[int]:
            return [at for param in params for at in positions(locations[param.name])]

        def entry_of(gradient_name: str) -> int:
            return positions(locations[gradient_name.removesuffix("_grad")])[0]

        return _Positions(
            locations,
            len(entries_of(op.arguments)),
            entries_of([param for param in op.params if param.kind == "choice"]),
            {
                param.name: (entry_of(param.name), entry_of(param.same_as))
                for param in (self.gradient.outputs if self.gradient else ())
                if param.same_as and param.same_as not in locations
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
        """`choices` has the value of each of `where.choices`, and `alike` tells for each of
        `where.same_gradients` whether its two entries are alike."""
        where = self._positions(lengths)
        tracked = [
            (param, entry, at)
            for param in self.op.inputs
            for entry, at in enumerate(positions(where.locations[param.name]))
            if needs_gradient[at] and not param.shape_only
        ]
        plan = Plan(len(types), where.first_result, [at for _, _, at in tracked], [])
        refusal = self.refusal([param.name for param, _, _ in tracked])
        for output in self.op.outputs:
            indices = [at - where.first_result for at in positions(where.locations[output.name])]
            if output.nograd or output.saved:
                plan.constant += indices
            elif refusal or not takes_gradient_of(self.gradient, output):
                plan.refusals |= dict.fromkeys(indices, refusal or self._refusal_of_output(output))
        if not refusal:
            shared = {name for name, same in zip(where.same_gradients, alike, strict=True) if same}
            if self._plan_results(plan, where, tracked, shared):
                choice_at = dict(zip(where.choices, choices, strict=True))
                self._plan_call(plan, where, types, choice_at)
        return plan

    def refusal(self, tracked: list[str]) -> str | None:
        """The message that says why those inputs can't have a gradient, or None if they can."""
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
        where: _Positions,
        tracked: list[tuple[Param, int, int]],
        shared: set[str],
    ) -> bool:
        """Fills in `picks` and `wanted`, and returns whether `f_grad` must be called. `shared`
        names the outputs of `f_grad` for which another gradient can serve."""
        assert self.gradient
        outputs = self.gradient.outputs
        names = [param.name for param in outputs]
        for param, entry, at in tracked:
            source = outputs[names.index(param.name + "_grad")]
            name = source.same_as if source.name in shared else source.name
            if name in names:
                plan.picks.append((at, names.index(name), entry if param.is_list else None))
            else:
                plan.picks.append(
                    (at, None, where.same_gradients[source.name][1] - where.first_result)
                )
        used = {(output, position) for _, output, position in plan.picks}
        for i, output in enumerate(outputs):
            entries = positions(where.locations[output.name.removesuffix("_grad")])
            is_used = [(i, k if output.is_list else None) in used for k in range(len(entries))]
            plan.wanted.append(not output.optional or (any(is_used) and (all(is_used) or is_used)))
        return any(output is not None for output, _ in used)

    def _plan_call(
        self, plan: Plan, where: _Positions, types: tuple[type, ...], choice_at: dict[int, str]
    ) -> None:
        """Fills in the arguments of `f_grad`, and sorts the entries among them into read, unread
        and plain."""
        assert self.gradient
        params, locations = self.gradient.arguments, where.locations
        wanted = dict(zip([p.name for p in self.gradient.outputs], plan.wanted, strict=True))
        for output in self.gradient.outputs:  # one that is a copy needs its original computed
            if output.same_as in wanted and wanted[output.name] and not self.gradient.pointwise:
                wanted[output.same_as] = True

        def is_read(param: Param, entry: int) -> bool:
            if param.read_if:
                chosen = [choice_at[at] for at in positions(locations[param.read_if])]
                choice = chosen[entry if len(chosen) > 1 else 0]
                return choice.lower() in map(str.lower, param.readers)
            return any(map(wanted.get, param.readers)) if param.readers else not param.shape_only

        plan.arguments = []
        for param in params:
            if param.name in locations:
                plan.arguments.append(locations[param.name])
                for entry, at in enumerate(positions(locations[param.name])):
                    if param.kind != "input" or not issubclass(types[at], self._tensor_type):
                        plan.plain.append(at)
                    else:
                        (plan.read if is_read(param, entry) else plan.unread).append(at)
            else:
                of_output = positions(locations[param.name.removesuffix("_grad")])
                plan.taken.append(([at - plan.first_result for at in of_output], param.optional))
                start = len(types) + of_output.start - plan.first_result
                stop = start + len(of_output)
                plan.arguments.append(slice(start, stop) if param.is_list else start)
