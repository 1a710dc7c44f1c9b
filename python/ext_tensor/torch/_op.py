"""An op as PyTorch's kernels need it, and the kernel that runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _core
from .._declaration import Declaration
from ._schema import Operator, as_list, as_returned, received, returned
from ._untraced import untraced


class Op:
    """An op of one version of a library. Its `operator` changes if another replaces that."""

    operator: Operator
    gradient: "Op | None" = None
    was_traced = False

    def __init__(
        self, library_name: str, declaration: Declaration, function: Callable[..., Any]
    ) -> None:
        self.library_name, self.declaration, self.function = library_name, declaration, function
        self.params, self.inputs = declaration.params, declaration.inputs
        self.lists = [i for i, param in enumerate(declaration.arguments) if param.is_list]
        self.output_lists = [i for i, param in enumerate(declaration.outputs) if param.is_list]
        self.choices = [i for i, param in enumerate(self.params) if param.kind == "choice"]
        self.mutates = any(param.mutated for param in self.inputs)
        self.traced: list[Operator] = []  # `operator` again, in a form that torch.compile can read
        self._has_tensor = any(param.is_required for param in self.inputs)
        self.direct = _core.function_of(declaration.handle, __name__, "", None)

    @untraced
    def run(self, /, *args: Any, **keywords: Any) -> Any:
        """The kernel for real tensors."""
        result = self._run_with(args, keywords) if keywords else self.direct(*args)
        if self._has_tensor:
            return result
        # With no tensor to take after, results are of our own type.
        return torch.utils._pytree.tree_map_only(_core.Tensor, torch.from_dlpack, result)  # type: ignore[attr-defined]

    def _run_with(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        arguments, wanted = received(self.operator, args, keywords)
        if wanted is None:
            return self.direct(*arguments)
        result = self.direct(*arguments, out=as_out(wanted))
        return returned(self.operator, as_list(self.operator, result))


def as_out(wanted: Sequence[Any]) -> Any:
    """The `out=` that skips what is not wanted."""

    def entry(want: Any) -> Any:
        return (None if want else False) if isinstance(want, bool) else list(map(entry, want))

    return as_returned(list(map(entry, wanted)))
