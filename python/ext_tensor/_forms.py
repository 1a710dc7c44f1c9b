"""Shape inference with no tensors, for `Bound.infer`.

A "form" stands for a tensor. It is a pair (dtype, shape), such as ("float32", ("batch", 768)), in
which a dim may be a number, a name, or a symbol that has arithmetic of its own, such as SymPy's.
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from numbers import Integral, Number
from typing import Any, NoReturn

from . import _core
from ._adapters import gpu_index
from ._declaration import Declaration, Param, as_returned


def _on_dims(sign: str, operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Makes an operation work on names too, by giving Python source: "n" + 1 is "n + 1"."""

    def combine(a: Any, b: Any) -> Any:
        if not isinstance(a, str) and not isinstance(b, str):
            return operation(a, b)
        left, right = (x if re.fullmatch(r"\w+", str(x)) else f"({x})" for x in (a, b))
        return f"{left} {sign} {right}"

    return combine


class _SizeAlgebra:
    """Answers the runtime's questions about dims that are not numbers; see `_core.infer`."""

    add, sub = _on_dims("+", operator.add), _on_dims("-", operator.sub)
    mul, floordiv = _on_dims("*", operator.mul), _on_dims("//", operator.floordiv)
    name = str

    @staticmethod
    def larger(size: Any, _: int) -> Any:
        return size  # only strides need it, and a form has none

    @staticmethod
    def same(a: Any, b: Any) -> bool:
        return (a == b) is True

    @staticmethod
    def match(a: Any, b: Any) -> bool:
        return True  # dims that must be equal are assumed to be, as each real call is checked too

    @staticmethod
    def pin(symbol: Any) -> NoReturn:
        raise ValueError(f"the op's shape rule needs a number for the dim {symbol}")


def _layout_of_form(op: Declaration, param: Param, place: str, form: Any) -> Any:
    """What `_core.infer` takes for an input, which may be a form, a tensor or a plain number."""
    if isinstance(form, Number):
        return form
    if hasattr(form, "dtype") and hasattr(form, "shape"):
        is_scalar = op.pointwise and form.shape == () and getattr(form, "place", "") == "cpu"
        form, place = (form.dtype, form.shape), "cpu" if is_scalar else place
    if not (isinstance(form, tuple) and len(form) == 2 and isinstance(form[1], (tuple, list))):
        raise TypeError(f"{op.name}: {param.name} is {form!r}, but must be a pair (dtype, shape)")
    for dim in form[1]:
        if dim is None or (isinstance(dim, Number) and not isinstance(dim, Integral)):
            raise TypeError(f"{op.name}: {param.name} has the dim {dim}; give an int or a name")
    shape = tuple(int(dim) if isinstance(dim, Integral) else dim for dim in form[1])
    return form[0], gpu_index(place), shape, (0,) * len(shape)


def _form_of_layout(param: Param, layout: Any) -> Any:
    """The form of a result. A dim that only the kernel can tell is None."""
    if layout is None:
        return None
    dtype, _, shape, _ = layout
    unknown = param.open_dims(len(shape))
    return dtype, tuple(None if i in unknown else dim for i, dim in enumerate(shape))


def infer(op: Declaration, arguments: dict[str, Any], place: str) -> Any:
    """The forms of the results, arranged as a call would return them."""
    values = []
    for param in op.arguments:
        value = arguments.get(param.name)
        if value is None and param.is_required:
            raise TypeError(f"{op.name}: the argument {param.name} is missing")
        is_input = param.kind == "input"
        values.append(
            param.map(partial(_layout_of_form, op, param, place), value) if is_input else value
        )
    results = []
    layouts = _core.infer(op.handle, tuple(values), _SizeAlgebra)[len(op.inputs) :]
    for param, entries in zip(op.returned, layouts, strict=False):
        forms = [_form_of_layout(param, layout) for layout in entries]
        results.append(forms if param.is_list else forms[0])
    return as_returned(results)
