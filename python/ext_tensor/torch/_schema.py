"""Converts a call between the form of an op's declaration and that of its PyTorch schema.

The code of this package works on the first: `arguments`, a list with a value for each input and
attribute; `wanted`, which says what outputs to compute; and `results`, a list with a value for each
output. The schema needs extra keywords, such as `x__number` and `y__wanted`, to say the same.
src/hosts/libtorch/schema.c writes the schemas, and explains those.

    a caller:  invoke(arguments, wanted) --> the dispatcher --> results
    a kernel:  received(args, keywords) --> its work --> returned(results)

torch.compile traces `invoke`, so that keeps to Python that it can follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from .._core import torch_schema
from .._declaration import Declaration, Param, as_returned
from .._torch_private import untraced

# For each output, whether to compute it; for a list, that may be said for each entry. None means
# that all are wanted.
Wanted = Sequence[bool | Sequence[bool]] | None


class Operator(NamedTuple):
    """An op as the dispatcher knows it."""

    name: str
    overload: Any  # torch.ops.<namespace>.<name>.default
    params: tuple[Param, ...]  # the inputs and attributes
    outputs: tuple[Param, ...]


def schema_of(op: Declaration, suffix: str = "", first: Sequence[str] = ()) -> str:
    """The text of an op's schema. A variant (see _tracing/rewrite.py) adds a suffix to the name,
    and some arguments that come `first`."""
    return torch_schema(op.handle).replace("(", f"{suffix}({''.join(f'{a}, ' for a in first)}", 1)


def as_list(op: Operator, returned: Any) -> list[Any]:
    """What an op returned, as a list by output. It is indexed, as an fx proxy can't be unpacked."""
    count = len(op.outputs)
    return [returned] if count == 1 else [returned[i] for i in range(count)]


def is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat))


def _is_symbol(value: Any) -> bool:
    return is_number(value) and not has_static_value(value)


def invoke(op: Operator, arguments: Sequence[Any], wanted: Wanted = None) -> list[Any]:
    """Calls an op through the dispatcher. Returns its results, with None for unwanted ones."""
    args, keywords = list(arguments), {}
    for i, param in enumerate(op.params):
        if param.kind == "input" and not isinstance(args[i], torch.Tensor) and is_number(args[i]):
            keywords[param.name + "__number"] = args[i]
            args[i] = None
        elif param.kind == "float" and any([_is_symbol(each) for each in param.entries(args[i])]):
            keywords[param.name + "__number"] = args[i]
            args[i] = [] if param.is_list else 0.0
        elif param.kind == "dtype" and any([isinstance(x, str) for x in param.entries(args[i])]):
            keywords[param.name + "__string"] = args[i]
            args[i] = [] if param.is_list else torch.int8
    if wanted is None:
        return as_list(op, op.overload(*args, **keywords))

    for param, want in zip(op.outputs, wanted, strict=True):
        if want is not True:
            keywords[param.name + "__wanted"] = [] if want is False and param.is_list else want
    results = as_list(op, op.overload(*args, **keywords))
    for i, want in enumerate(wanted):
        if not isinstance(want, bool):
            kept = iter(results[i])
            results[i] = [next(kept) if entry else None for entry in want]
    return results


def received(
    op: Operator, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[list[Any], Wanted]:
    """`arguments` and `wanted`, from what the dispatcher passes to a kernel."""
    arguments = [*args, *[None] * (len(op.params) - len(args))]
    for i, param in enumerate(op.params):
        number = keywords.get(param.name + "__number") if keywords else None
        if number is not None and (arguments[i] is None or param.kind == "float"):
            arguments[i] = number
        elif param.kind == "dtype" and keywords.get(param.name + "__string") is not None:
            arguments[i] = keywords[param.name + "__string"]
        elif arguments[i] is None:
            arguments[i] = param.default
    if not keywords:
        return arguments, None
    wanted = [keywords.get(param.name + "__wanted") for param in op.outputs]
    if all(want is None for want in wanted):
        return arguments, None
    return arguments, [True if want is None else want or False for want in wanted]


def kernel_of(
    op: Operator, function: Callable[[list[Any], Wanted], list[Any]]
) -> Callable[..., Any]:
    """Makes a kernel for the dispatcher from a function of `arguments` and `wanted`."""

    @untraced
    def kernel(*args: Any, **keywords: Any) -> Any:
        return returned(op, function(*received(op, args, keywords)))

    return kernel


def returned(op: Operator, results: Sequence[Any]) -> Any:
    """What a kernel must return for these results. A list holds only its wanted entries."""
    return as_returned(
        [
            [entry for entry in result if entry is not None] if param.is_list else result
            for param, result in zip(op.outputs, results, strict=True)
        ]
    )


def is_wanted(wanted: Wanted, output: int, entry: int) -> bool:
    want = True if wanted is None else wanted[output]
    return want if isinstance(want, bool) else want[entry]


def only_wanted(op: Operator, results: Sequence[Any], wanted: Wanted) -> list[Any]:
    """The results of a call that computed every output, with None for any that is not wanted."""
    return [
        [each if is_wanted(wanted, i, k) else None for k, each in enumerate(result)]
        if param.is_list
        else (result if is_wanted(wanted, i, 0) else None)
        for i, (param, result) in enumerate(zip(op.outputs, results, strict=True))
    ]
