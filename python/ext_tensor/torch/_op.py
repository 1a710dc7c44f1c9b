"""What the kernels of this package know of an op, and the kernel that runs it on real tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _core
from .._backward import Planner
from .._declaration import Declaration, as_out, as_returned
from .._library import Library
from .._torch_private import untraced
from ._schema import Operator, Wanted, as_list, received, returned


class Op:
    """An op of one loaded library. _registry.py sets `operator` and `variants`, and sets them again
    if the library has to give its name in torch.ops to another."""

    operator: Operator
    variants: dict[str, Any]  # their overloads, by suffix; see _tracing/rewrite.py
    was_traced = False

    def __init__(self, library: Library, declaration: Declaration) -> None:
        self.library_name, self.declaration = library.name, declaration
        self.function: Callable[..., Any] = getattr(library, declaration.name)  # what users call
        self.direct = library._kernel_of(declaration.name)  # which never goes to the dispatcher
        gradient = library._declarations.get(declaration.name + "_grad")
        self.planner = Planner(declaration, gradient, Tensor, _are_alike, "detach {}")
        self.gradient = (
            getattr(library, gradient.name) if self.planner.gradient and gradient else None
        )
        self.inputs, self.outputs = declaration.inputs, declaration.outputs
        # The indices of the arguments that are lists, and of such outputs.
        self.lists = [i for i, param in enumerate(declaration.arguments) if param.is_list]
        self.output_lists = [i for i, param in enumerate(self.outputs) if param.is_list]
        self.returned_count = len(declaration.returned)
        self.mutates = any(param.mutated for param in self.inputs)
        self._has_required_input = any(param.is_required for param in self.inputs)

    @untraced
    def run(self, /, *args: Any, **keywords: Any) -> Any:
        """The dispatcher's kernel for real tensors."""
        if keywords or not self._has_required_input:
            return returned(self.operator, self.compute(*received(self.operator, args, keywords)))
        return self.direct(*args)

    def compute(self, arguments: list[Any], wanted: Wanted) -> list[Any]:
        """As `invoke`, but it skips the dispatcher."""
        result = self.direct(*arguments, out=as_out(wanted)) if wanted else self.direct(*arguments)
        results = as_list(self.operator, result)
        if self._has_required_input:
            return results
        # A call with no PyTorch tensor among its inputs returns ext_tensor.Tensors.
        return [p.map(_as_tensor, each) for p, each in zip(self.outputs, results, strict=True)]

    def for_caller(self, results: list[Any]) -> Any:
        """What a user's call returns, which leaves out the `saved` outputs."""
        return as_returned(results[: self.returned_count])


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors can share one gradient. It adds no guard on symbolic sizes."""
    if a.dtype != b.dtype or a.device != b.device or a.ndim != b.ndim:
        return False
    if type(a) is Tensor and type(b) is Tensor:
        return a.shape == b.shape
    return all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def _as_tensor(result: Any) -> Any:
    return torch.from_dlpack(result) if isinstance(result, _core.Tensor) else result  # type: ignore[attr-defined]
