"""The op `f_grad` as the backward of `f`. Its declaration says what the forward must keep.

Working that out takes longer than a small op, so it is done once for each kind of call. The plan
then says it by position among the call's entries: its arguments and results, with lists spread out.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count, islice
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from .._declaration import Param
from .._gradients import refusal_of_backward
from .._torch import Unread
from ._op import Op, as_out

Place = int | list[int]  # of a param's entry, or of a list's
Tracked = list[tuple[int, int]]  # the input and the entry of each tensor that requires grad

_layout_of = attrgetter("shape", "dtype", "device")


class Kind(NamedTuple):
    """All that matters about a call."""

    op: Op
    lengths: tuple[int, ...]  # of the arguments that are lists
    marks: tuple[bool | None, ...]  # by entry: whether it requires grad, or None if it is no tensor
    choices: tuple[tuple[str, ...], ...]
    output_lengths: tuple[int, ...]  # empty until the op has run


class Plan(NamedTuple):
    kind: Kind
    tracked: list[int]
    labels: Tracked
    outputs: list[Place]  # among the results' entries alone
    refusal: str | None
    saved: Sequence[int] = ()
    unread: Sequence[int] = ()
    others: Sequence[int] = ()  # numbers, strings and the like
    arguments: Sequence[Place] = ()  # for the gradient: among those three, then the results' grads
    out: Any = None  # for the gradient, to skip what is not wanted
    picks: Sequence[tuple[int, int | None]] = ()  # by tracked tensor: its output, and entry


def spread(values: list[Any], lists: list[int]) -> tuple[list[Any], tuple[int, ...]]:
    """The entries of the values, and the lengths of those that are lists."""
    entries = list(values)
    for i in reversed(lists):
        entries[i : i + 1] = values[i] or ()
    return entries, tuple([len(values[i] or ()) for i in lists])


def gathered(entries: Sequence[Any], places: Sequence[Place]) -> list[Any]:
    return [entries[at] if isinstance(at, int) else [entries[i] for i in at] for at in places]


def plan_for(op: Op, arguments: list[Any]) -> tuple[Plan, list[Any]]:
    """Also gives the entries of the arguments."""
    entries, lengths = spread(arguments, op.lists) if op.lists else (arguments, ())
    marks = tuple([getattr(entry, "requires_grad", None) for entry in entries])
    if not op.choices:
        return _plan(op, lengths, marks, (), ()), entries
    choices = tuple([tuple(op.params[i].entries(arguments[i])) for i in op.choices])
    return _plan(op, lengths, marks, choices, ()), entries


def with_output_lengths(plan: Plan, lengths: tuple[int, ...]) -> Plan:
    return _plan(*plan.kind._replace(output_lengths=lengths))


def keep(ctx: Any, plan: Plan, entries: list[Any]) -> None:
    ctx.save_for_backward(*[entries[i] for i in plan.saved])
    kept: list[Any] = [
        None if entries[i] is None else Unread(_layout_of(entries[i])) for i in plan.unread
    ]
    ctx.kept = plan, kept + [entries[i] for i in plan.others]


def gradients(ctx: Any, result_grads: Sequence[Any]) -> list[Tensor]:
    """One for each tracked tensor."""
    plan, kept = ctx.kept
    if plan.refusal:
        raise RuntimeError(plan.refusal)
    arguments = gathered([*ctx.saved_tensors, *kept, *result_grads], plan.arguments)
    results = plan.kind.op.gradient.function(*arguments, out=plan.out)  # plain, where it can be
    results = results if isinstance(results, tuple) else (results,)
    return [results[i] if entry is None else results[i][entry] for i, entry in plan.picks]


def _places(params: Sequence[Param], lengths: Iterable[int]) -> list[list[int]]:
    numbers, lengths = count(), iter(lengths)
    return [list(islice(numbers, next(lengths, 0) if param.is_list else 1)) for param in params]


def _as_place(param: Param, entries: list[int]) -> Place:
    return entries if param.is_list else entries[0]


@lru_cache(maxsize=1024)
def _plan(*fields: Any) -> Plan:
    kind = Kind(*fields)
    op = kind.op
    places = _places(op.params, kind.lengths + kind.output_lengths)
    labels = [
        (i, k)
        for i, param in enumerate(op.inputs)
        for k, at in enumerate(places[i])
        if kind.marks[at] and not param.shape_only
    ]
    outputs = list(
        map(_as_place, op.operator.outputs, _places(op.operator.outputs, kind.output_lengths))
    )
    plan = Plan(kind, [places[i][k] for i, k in labels], labels, outputs, _refusal(op, labels))
    return plan if plan.refusal else _with_gradient(plan, places)


def _with_gradient(plan: Plan, places: list[list[int]]) -> Plan:
    op, marks, tracked = plan.kind.op, plan.kind.marks, set(plan.tracked)
    assert op.gradient
    names = [param.name for param in op.params]
    place_of = dict(zip(names, places, strict=True))
    chosen = {names[i]: each for i, each in zip(op.choices, plan.kind.choices, strict=True)}

    wanted: dict[str, bool | list[bool]] = {}
    for param in op.gradient.operator.outputs:
        entries = [at in tracked for at in place_of[param.name.removesuffix("_grad")]]
        wanted[param.name] = not param.optional or (any(entries) and (all(entries) or entries))

    def is_read(param: Param, entry: int) -> bool:
        if param.read_if:
            choices = chosen[param.read_if]
            choice = choices[entry if len(choices) > 1 else 0]
            return choice.lower() in map(str.lower, param.readers)
        return any(map(wanted.get, param.readers)) if param.readers else not param.shape_only

    saved, unread, others = list[int](), list[int](), list[int]()
    for param in op.gradient.operator.params:
        for k, at in enumerate(place_of.get(param.name, ())):
            is_tensor = param.kind == "input" and (at >= len(marks) or marks[at] is not None)
            (others if not is_tensor else saved if is_read(param, k) else unread).append(at)
    position = {at: i for i, at in enumerate(saved + unread + others)}

    def argument(param: Param) -> Place:
        if param.name in place_of:
            return _as_place(param, [position[at] for at in place_of[param.name]])
        of_result = place_of[param.name.removesuffix("_grad")]
        return _as_place(param, [len(position) + at - len(marks) for at in of_result])

    return plan._replace(
        saved=saved,
        unread=unread,
        others=others,
        arguments=list(map(argument, op.gradient.operator.params)),
        out=as_out(list(wanted.values())),
        picks=[
            (list(wanted).index(names[i] + "_grad"), k if op.params[i].is_list else None)
            for i, k in plan.labels
        ],
    )


def _refusal(op: Op, tracked: Tracked) -> str | None:
    gradient = op.gradient.declaration if op.gradient else None
    names = [op.params[i].name for i, _ in tracked]
    return refusal_of_backward(op.declaration, gradient, names, "detach it")
