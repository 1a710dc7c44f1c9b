"""An op in Paddle's autograd graph, with the op `f_grad` as the backward of `f`."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import paddle

from ._adapters import plain_float
from ._backward import Planner, gathered, places_of, positions, spread
from ._core import from_dlpack
from ._declaration import Declaration, Param, as_returned, by_output
from ._library import loaded


class _Op(NamedTuple):
    declaration: Declaration
    kernel: Callable[..., Any]
    gradient: Any
    planner: Planner


@cache
def _op_of(handle: object) -> _Op:
    ops = ((library, op) for library in loaded() for op in library._declarations.values())
    library, op = next((library, op) for library, op in ops if op.handle is handle)
    gradient = library._declarations.get(op.name + "_grad")
    planner = Planner(op, gradient, paddle.Tensor, _never_shared, "set stop_gradient on {}")
    return _Op(
        op, library._kernel_of(op.name), gradient and getattr(library, gradient.name), planner
    )


def _never_shared(*_: Any) -> bool:
    """Paddle adds to a leaf's gradient in place, even if that tensor is another's gradient too."""
    return False


def _stand_in(tensor: Any) -> Any:
    return tensor.new_empty([1]).as_strided(tensor.shape, [0] * tensor.ndim)


class _Backward:
    """What the gradient takes from one call."""

    def __init__(self, op: _Op, entries: list[Any], lengths: tuple[int, ...], count: int) -> None:
        """The last `count` entries are the results."""
        self.op = op
        needs = tuple(not getattr(entry, "stop_gradient", True) for entry in entries)
        self.plan = plan = op.planner.plan(entries, lengths, needs)
        # A PyLayer checks no version, and a result that is not detached would make a cycle.
        kept = {at: entries[at].detach() for at in plan.read}
        self.read = list(kept.values())
        self.versions = [tensor.inplace_version for tensor in self.read]
        kept |= {at: _stand_in(entries[at]) for at in plan.unread}
        kept |= {at: entries[at] for at in plan.plain}
        self.entries = [kept.get(at) for at in range(len(entries))]
        self.results: list[Any] = [
            y if y is None else _stand_in(y) for y in entries[len(entries) - count :]
        ]
        params = op.declaration.params
        places = zip(params, places_of(params, lengths), strict=True)
        names = {at: param.name for param, place in places for at in positions(place)}
        self.names = [names[at] for at in plan.read]

    def __call__(self, of_tensors: Iterable[Any]) -> tuple[Any, ...]:
        given = iter(of_tensors)
        incoming = [y if y is None else next(given) for y in self.results]
        for index, result in enumerate(self.results):
            if index in self.plan.constant or not _is_inexact(result):
                incoming[index] = None
        found = self.plan.gradients(self.entries, incoming, self._zeros, self._call)
        return tuple(found[at] for at in self.plan.tracked)

    def _zeros(self, index: int) -> Any:
        return paddle.zeros(self.results[index].shape, self.results[index].dtype)

    def _call(self, arguments: list[Any]) -> list[Any]:
        name = self.op.declaration.name
        for each, tensor, version in zip(self.names, self.read, self.versions, strict=True):
            if tensor.inplace_version != version:
                raise RuntimeError(
                    f"{name}: its gradient reads {each}, which has been modified in place"
                )
        if paddle.is_grad_enabled():
            raise RuntimeError(f"{name}: create_graph is set, but ops have no second derivative")
        return by_output(self.op.gradient(*arguments, out=self.plan.out), len(self.plan.wanted))


def _is_inexact(tensor: Any) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Ties results that are there already to the tracked inputs."""

    @staticmethod
    def forward(ctx: Any, results: Iterable[Any], backward: _Backward, *_: Any) -> Any:
        outputs, ctx.gradients = list(results), backward
        constant = backward.plan.constant
        tensors = [(i, y) for i, y in enumerate(outputs) if y is not None]
        ctx.mark_non_differentiable(*[y for i, y in tensors if i in constant or not _is_inexact(y)])
        ctx.set_materialize_grads(False)
        return tuple(y for _, y in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return ctx.gradients(grads)


def _as_kept(op: _Op, param: Param, value: Any) -> Any:
    """As the backward must find it, whatever happens meanwhile to what the caller passed."""
    if param.kind == "float":
        try:
            return plain_float(value)
        except TypeError as error:
            raise TypeError(f"{op.declaration.name}: {param.name}: {error}") from None
    if param.kind in ("int", "bool"):
        return value.item() if hasattr(value, "item") else value
    if isinstance(value, paddle.Tensor) or not hasattr(value, "__dlpack__"):
        return value
    array = from_dlpack(value)
    return paddle.from_dlpack(array.copy_to(array.place))  # type: ignore[arg-type]


def call(handle: object, given: list[Any], out: Any) -> Any:
    """Takes a call that needs a gradient. An argument that is left out is None."""
    op = _op_of(handle)
    declaration, params = op.declaration, op.declaration.params
    if out is not None or any(param.mutated for param in declaration.inputs):
        raise RuntimeError(
            f"{declaration.name}: a tensor has stop_gradient=False, but a call that writes in "
            "place has no gradient; detach it, or call under paddle.no_grad()"
        )
    values = [p.default if x is None else x for p, x in zip(params, given, strict=False)]
    with paddle.no_grad():
        named = {p.name: x for p, x in zip(params, values, strict=False) if x is not None}
        results = by_output(op.kernel(**named), len(declaration.outputs))
    values = [
        param.map(partial(_as_kept, op, param), value)
        for param, value in zip(params, values + results, strict=True)
    ]

    entries, lengths = spread(values, [i for i, param in enumerate(params) if param.is_list])
    places = places_of(params, lengths)[len(given) :]
    count = sum(len(positions(place)) for place in places)
    first = len(entries) - count
    backward = _Backward(op, entries, lengths, count)
    if backward.plan.tracked and any(y is not None for y in entries[first:]):
        tracked = [entries[at] for at in backward.plan.tracked]
        # Paddle would take a list of tensors for more inputs.
        tied = iter(_Node.apply(iter(entries[first:]), backward, *tracked))  # type: ignore[no-untyped-call]
        entries[first:] = [y if y is None else next(tied) for y in entries[first:]]
    return as_returned(gathered(entries, places)[: len(declaration.returned)])
