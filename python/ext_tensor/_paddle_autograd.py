"""Puts an op in Paddle's autograd graph, with the op `f_grad` as the backward of `f`.

`call` runs the kernel with gradients off, and then attaches the results to the graph with a
PyLayer. _backward.py decides what to keep for the backward, and how to call `f_grad`. It sees a
call as one flat list of "entries": the arguments and then the results, with each list spread out.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import paddle

from ._adapters import plain_float
from ._backward import Planner, gathered, locations_of, positions, spread
from ._core import from_dlpack
from ._declaration import Declaration, Param, as_returned, by_output
from ._library import loaded


class _Op(NamedTuple):
    declaration: Declaration
    kernel: Callable[..., Any]
    gradient: Any  # the function of `f_grad`, or None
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
    """Says that two inputs may never be given the same tensor as their gradient.

    Paddle adds to a leaf's gradient in place, which would change the other's too.
    """
    return False


def _shape_only_copy(tensor: Any) -> Any:
    """A tensor of the same shape and dtype that holds only one element of memory."""
    return tensor.new_empty([1]).as_strided(tensor.shape, [0] * tensor.ndim)


class _Backward:
    """The backward of one call. It keeps what `f_grad` needs, and gives the gradients."""

    def __init__(
        self, op: _Op, entries: list[Any], lengths: tuple[int, ...], result_count: int
    ) -> None:
        """The last `result_count` entries are the results."""
        self.op = op
        needs = tuple(not getattr(entry, "stop_gradient", True) for entry in entries)
        self.plan = plan = op.planner.plan(entries, lengths, needs)
        # A kept result would make a reference cycle if it were not detached. And a PyLayer does not
        # notice if a kept tensor is modified, so the versions are noted here.
        kept = {at: entries[at].detach() for at in plan.read}
        self.read = list(kept.values())
        self.versions = [tensor.inplace_version for tensor in self.read]
        kept |= {at: _shape_only_copy(entries[at]) for at in plan.unread}
        kept |= {at: entries[at] for at in plan.plain}
        self.entries = [kept.get(at) for at in range(len(entries))]
        self.results: list[Any] = [
            y if y is None else _shape_only_copy(y) for y in entries[len(entries) - result_count :]
        ]
        params = op.declaration.params
        located = zip(params, locations_of(params, lengths), strict=True)
        names = {at: param.name for param, where in located for at in positions(where)}
        self.names = [names[at] for at in plan.read]  # of the kept tensors, for messages

    def __call__(self, tensor_gradients: Iterable[Any]) -> tuple[Any, ...]:
        """Takes a gradient for each result that is there, and gives one for each tracked input."""
        given = iter(tensor_gradients)
        incoming = [y if y is None else next(given) for y in self.results]
        for index, result in enumerate(self.results):
            if index in self.plan.constant or not _is_float_or_complex(result):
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


def _is_float_or_complex(tensor: Any) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A graph node whose forward computes nothing: it is given the finished results."""

    @staticmethod
    def forward(ctx: Any, results: Iterable[Any], backward: _Backward, *_: Any) -> Any:
        outputs, ctx.gradients = list(results), backward
        constant = backward.plan.constant
        tensors = [(i, y) for i, y in enumerate(outputs) if y is not None]
        ctx.mark_non_differentiable(
            *[y for i, y in tensors if i in constant or not _is_float_or_complex(y)]
        )
        ctx.set_materialize_grads(False)
        return tuple(y for _, y in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return ctx.gradients(grads)


def _snapshot(op: _Op, param: Param, value: Any) -> Any:
    """An argument in a form that stays the same until the backward, whatever the caller does to it.

    A scalar attribute becomes a Python number, and another framework's array is copied.
    """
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
    """Runs a call that needs a gradient. In `given`, an argument that was left out is None."""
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
        param.map(partial(_snapshot, op, param), value)
        for param, value in zip(params, values + results, strict=True)
    ]

    entries, lengths = spread(values, [i for i, param in enumerate(params) if param.is_list])
    of_outputs = locations_of(params, lengths)[len(given) :]
    result_count = sum(len(positions(where)) for where in of_outputs)
    first = len(entries) - result_count
    backward = _Backward(op, entries, lengths, result_count)
    if backward.plan.tracked and any(y is not None for y in entries[first:]):
        tracked = [entries[at] for at in backward.plan.tracked]
        # The results go in as an iterator, as Paddle would treat a list of tensors as more inputs.
        attached = iter(_Node.apply(iter(entries[first:]), backward, *tracked))  # type: ignore[no-untyped-call]
        entries[first:] = [y if y is None else next(attached) for y in entries[first:]]
    return as_returned(gathered(entries, of_outputs)[: len(declaration.returned)])
