"""An op in Paddle's autograd graph, with the op `f_grad` as the backward of `f`."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import paddle

from ._core import from_dlpack
from ._declaration import Declaration, Param
from ._gradients import refusal_of_backward
from ._library import Library, loaded

Values = dict[str, Any]  # by the name of a param


class _Backward:
    """What the gradient takes from one call."""

    def __init__(self, library: Library, op: Declaration, values: Values) -> None:
        self.library, self.op = library, op
        self.gradient = library._declarations.get(op.name + "_grad")
        self.tracked = {
            param.name: [_is_tracked(param, entry) for entry in param.entries(values[param.name])]
            for param in self.op.inputs
        }
        self.slots = {param.name: param.map(id, values[param.name]) for param in self.op.outputs}
        self.versions: list[tuple[str, Any, int]] = []
        self.kept = {
            param.name: param.map(partial(self._keep, param), values[param.name])
            for param in (self.gradient.arguments if self.gradient else ())
            if param.name in values
        }

    def _keep(self, param: Param, entry: Any) -> Any:
        if not isinstance(entry, paddle.Tensor):
            return entry
        if param.shape_only:
            return entry.new_empty([1]).as_strided(entry.shape, [0] * entry.ndim)
        # A PyLayer checks no version, and a result that is not detached would make a cycle.
        kept = entry.detach()
        self.versions.append((param.name, kept, kept.inplace_version))
        return kept

    def _refusal(self) -> str | None:
        name = self.op.name
        tracked = [each for each, marks in self.tracked.items() if any(marks)]
        if refusal := refusal_of_backward(self.op, self.gradient, tracked, "set its stop_gradient"):
            return refusal
        for each, tensor, version in self.versions:
            if tensor.inplace_version != version:
                return f"{name}: its gradient reads {each}, which has been modified in place"
        if paddle.is_grad_enabled():
            return f"{name}: create_graph is set, but ops have no second derivative"
        return None

    def _out_for(self, param: Param) -> Any:
        """Skips the gradients that nobody wants."""
        marks = self.tracked[param.name.removesuffix("_grad")]
        if not param.optional or all(marks):
            return None
        return [None if mark else False for mark in marks] if param.is_list else False

    def __call__(self, grads: Iterable[Any]) -> tuple[Any, ...]:
        if refusal := self._refusal():
            raise RuntimeError(refusal)
        assert self.gradient
        of_outputs = _refilled(self.op.outputs, self.slots, grads)
        values = {name + "_grad": grad for name, grad in of_outputs.items()} | self.kept
        result = getattr(self.library, self.gradient.name)(
            *[values[param.name] for param in self.gradient.arguments],
            out=_as_returned(map(self._out_for, self.gradient.outputs)),
        )
        results = _by_name(self.gradient.outputs, result)
        return tuple(
            param.entries(results[param.name + "_grad"])[k]
            for param in self.op.inputs
            for k, is_tracked in enumerate(self.tracked[param.name])
            if is_tracked
        )


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Ties results that are there already to the tracked inputs."""

    @staticmethod
    def forward(ctx: Any, results: Iterable[Any], gradients: _Backward, *_: Any) -> Any:
        outputs, ctx.gradients = tuple(results), gradients
        exact = [y for y in outputs if not (y.is_floating_point() or y.is_complex())]
        ctx.mark_non_differentiable(*exact)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return ctx.gradients(grads)


def _is_tracked(param: Param, entry: Any) -> bool:
    return isinstance(entry, paddle.Tensor) and not entry.stop_gradient and not param.shape_only


def _by_name(outputs: list[Param], result: Any) -> Values:
    results = [result] if len(outputs) == 1 else result or ()
    return {param.name: value for param, value in zip(outputs, results, strict=True)}


def _as_returned(values: Iterable[Any]) -> Any:
    values = tuple(values)
    return values[0] if len(values) == 1 else values or None


def _refilled(params: list[Param], values: Values, entries: Iterable[Any]) -> Values:
    """The same lists and single values, holding `entries`."""
    source = iter(entries)
    return {param.name: param.map(lambda _: next(source), values[param.name]) for param in params}


def _as_paddle(value: Any) -> Any:
    if isinstance(value, paddle.Tensor) or not hasattr(value, "__dlpack__"):
        return value
    return paddle.from_dlpack(from_dlpack(value))  # type: ignore[arg-type]


@cache
def _op_of(handle: object) -> tuple[Library, Declaration]:
    ops = ((library, op) for library in loaded() for op in library._declarations.values())
    return next((library, op) for library, op in ops if op.handle is handle)


def call(handle: object, arguments: list[Any], out: Any) -> Any:
    """Takes a call that needs a gradient. An argument that is left out is None."""
    library, op = _op_of(handle)
    if out is not None or any(param.mutated for param in op.inputs):
        raise RuntimeError(
            f"{op.name}: a tensor has stop_gradient=False, but a call that writes in place has no "
            "gradient; detach it, or call under paddle.no_grad()"
        )
    given = {p.name: x for p, x in zip(op.arguments, arguments, strict=True) if x is not None}
    with paddle.no_grad():
        given |= _by_name(op.outputs, getattr(library, op.name)(**given))
    values = {p.name: p.map(_as_paddle, given.get(p.name, p.default)) for p in op.params}

    tracked = [x for p in op.inputs for x in p.entries(values[p.name]) if _is_tracked(p, x)]
    results = [y for p in op.outputs for y in p.entries(values[p.name]) if y is not None]
    if tracked and results:
        # Paddle would take a list of tensors for more inputs.
        backward = _Backward(library, op, values)
        results = _Node.apply(iter(results), backward, *tracked)  # type: ignore[no-untyped-call]
    return _as_returned(_refilled(op.outputs, values, results).values())
