"""Adapts a call to what AOTInductor can compile, or refuses it.

A package that AOTInductor makes may hold the ops themselves, which a C++ program defines too (see
ext_tensor/libtorch.hpp), but none of the variants of rewrite.py.
"""

from typing import Any

import torch

from ..._adapters import dtype_name
from .._op import Op
from .._schema import Wanted, invoke
from .._shapes import infer


def adapted(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any] | None:
    """Traces an equivalent call and returns its results, or returns None if no change is needed.

    AOTInductor fails if an op returns None for a tensor, so every output that is not a list is
    computed, wanted or not. And under some releases a package's float32 arrives as float64, so
    dtypes are passed by name.
    """
    pairs = list(zip(op.outputs, wanted or [True] * len(op.outputs), strict=True))
    given = list(zip(op.operator.params, arguments, strict=True))
    has_dtype = any(isinstance(x, torch.dtype) for p, value in given for x in p.entries(value))
    if not has_dtype and all(want or param.is_list for param, want in pairs):
        return None
    named = [p.map(dtype_name, value) if p.kind == "dtype" else value for p, value in given]
    results = invoke(op.operator, named, [want if p.is_list else True for p, want in pairs])
    return [y if want or p.is_list else None for (p, want), y in zip(pairs, results, strict=True)]


def check_compilable(op: Op, arguments: list[Any]) -> None:
    """Raises for a call that AOTInductor would compile wrongly, or fail on."""
    given = list(zip(op.operator.params, arguments, strict=True))
    problems = [
        f"{param.name} is empty, which AOTInductor would pass on as its default; declare it with "
        "no default"
        for param, value in given
        if param.kind == "int" and param.is_list and param.default and not value
    ]
    written = {param.name: param.entries(value) for param, value in given if param.mutated}
    if written and not any(written.values()):
        problems.append(f"AOTInductor needs an input to write, so pass {' or '.join(written)}")
    layouts = infer(op.declaration, arguments)[len(op.inputs) :]
    problems += [
        f"AOTInductor needs a tensor for {param.name}, so pass {param.name.removesuffix('_grad')}"
        for param, entries in zip(op.outputs, layouts, strict=True)
        if not param.is_list and entries[0] is None
    ]
    if problems:
        raise RuntimeError(f"{op.declaration.name}: {problems[0]}")
