"""An op's declaration, as the runtime parsed it, and the signature and help that follow from it.

Each framework's glue, the checker and the command line learn about an op from these classes.
docs/declarations.md describes the notation.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

# A declared dim is a mark ("_", "?", "*" or "..."), or else a sum of terms. Each term is a number
# and the names that it multiplies, so `2 * B * K + 1` is [(2, ["B", "K"]), (1, [])].
Dim = str | list[tuple[int, list[str]]]
Shape = tuple[Any, ...]  # of ints, or of a host's symbols

_ANNOTATIONS = {"bool": "bool", "int": "int", "float": "float", "string": "str", "choice": "str"}


class Param(NamedTuple):
    """An input, an attribute or an output. Its `kind` tells which."""

    name: str
    kind: str  # input, output, bool, int, float, string, dtype or choice
    is_list: bool
    strided: bool  # the kernel takes any strides
    optional: bool
    mutated: bool  # `mut`: an input that is written in place
    shape_only: bool  # `shape`: an input whose values are never read
    broadcast: bool  # an input that may have any shape that broadcasts to the declared one
    nograd: bool  # an output through which no gradient flows
    saved: bool  # an output that only the gradient gets, and not the caller
    same_as: str | None  # the other gradient that an output equals
    named_dim: str | None  # the dim that a list's length, or an int's value, gives
    min_length: int  # of a list
    max_length: int
    type_variable: str | None
    dtypes: list[str]  # allowed besides those of the type variable
    dims: list[Dim]
    choices: list[str]
    default: Any  # None if there is none
    # For an input whose values only some calls read. `read if pool is max | min` gives "pool" and
    # ["max", "min"]. `read for y_grad` gives None and ["y_grad"].
    read_if: str | None
    readers: list[str]

    @property
    def is_required(self) -> bool:
        return self.default is None and not self.optional

    @property
    def is_open(self) -> bool:
        """Whether it has a `?`, which is a dim whose size only the kernel can tell."""
        return "?" in self.dims

    @property
    def has_samples(self) -> bool:
        """Whether it has a `...`, which stands for any number of batch dims."""
        return "..." in self.dims

    def open_dims(self, ndim: int) -> list[int]:
        """The position of each `?` in a shape of that rank."""
        variadic = next((i for i, dim in enumerate(self.dims) if dim in ("*", "...")), ndim)
        spare = ndim - len(self.dims)
        return [i + spare * (i > variadic) for i, dim in enumerate(self.dims) if dim == "?"]

    def entries(self, value: Any) -> list[Any]:
        """What a call gives for this param, as a list, which is empty if it is absent."""
        return [] if value is None else list(value) if self.is_list else [value]

    def map(self, function: Callable[[Any], Any], value: Any) -> Any:
        """Applies a function to a value, or to each entry if it is a list. None stays None."""
        if value is None:
            return None
        if self.is_list:
            return [None if entry is None else function(entry) for entry in value]
        return function(value)

    @property
    def annotation(self) -> str:
        """Its type, as a .pyi file gives it."""
        one = _ANNOTATIONS.get(self.kind, "Any")
        if self.kind == "output":
            return f"list[{one}]" if self.is_list else one
        return f"Sequence[{one}]" + " | None" * self.optional if self.is_list else one


class Declaration(NamedTuple):
    """All that is declared of one op."""

    handle: object  # stands for the op in calls of _core
    name: str
    doc: str
    fields: dict[str, str | None]  # the declaration as written, by titles such as "Inputs"
    has_cpu: bool
    has_gpu: bool
    has_shape_rule: bool
    pointwise: bool
    rowwise: bool  # the samples along `...` are independent
    columnwise: bool  # and so are the columns
    positional: bool  # a result depends on its element's index, as a random number does
    deterministic: bool
    params: list[Param]  # the inputs, then the attributes, then the outputs
    types: dict[str, list[str]]  # the dtypes of each type variable
    is_gradient: bool  # it is `f_grad`, and its library has `f`

    @classmethod
    def parse(cls, described: dict[str, Any], siblings: list[str]) -> "Declaration":
        """From the dict that _core gives for an op. `siblings` names all ops of its library."""
        name, params = described["name"], [Param(**param) for param in described["params"]]
        is_gradient = name.endswith("_grad") and name.removesuffix("_grad") in siblings
        as_given = cls(**described, is_gradient=is_gradient)
        return as_given._replace(params=params, types=dict(described["types"]))

    @property
    def arguments(self) -> list[Param]:
        """The inputs and the attributes."""
        return [param for param in self.params if param.kind != "output"]

    @property
    def inputs(self) -> list[Param]:
        return [param for param in self.params if param.kind == "input"]

    @property
    def outputs(self) -> list[Param]:
        return [param for param in self.params if param.kind == "output"]

    @property
    def returned(self) -> list[Param]:
        """The outputs that a user's call gives. The `saved` ones follow those."""
        return [param for param in self.outputs if not param.saved]

    def takes_batch_as_samples(self, varying: Collection[str]) -> bool:
        """Whether vmap can make one call, in which the batch is the first dim of `...`.

        `varying` names the arguments that are batched, and the outputs that are computed.
        """
        concerned = [param for param in self.params if param.name in varying or param.mutated]
        return self.rowwise and not self.positional and all(p.has_samples for p in concerned)

    def lined_up(self, param: Param, shape: Shape, ranks: dict[str, int]) -> Shape:
        """An input's shape, with a 1 in front for each dim that a `broadcast` input leaves out.

        `ranks` has the rank of each input that is given, by name.
        """
        if not param.broadcast:
            return shape
        whole = next(
            p for p in self.inputs if p.has_samples and p.name in ranks and not p.broadcast
        )
        rank = ranks[whole.name] - len(whole.dims) + len(param.dims)
        return (1,) * (rank - len(shape)) + shape

    def signature(self, annotated: bool = False) -> str:
        """The op's signature, as Python source.

        If a required argument follows one with a default, it and all later ones are keyword-only.
        """
        parts: list[str] = []
        for param in self.arguments:
            if param.is_required and any("=" in part for part in parts) and "*" not in parts:
                parts.append("*")
            parts.append(param.name + (f": {param.annotation}" if annotated else ""))
            if not param.is_required:
                parts[-1] += (" = " if annotated else "=") + _source(param.default, annotated)
        if self.outputs:
            parts += ["*"] * ("*" not in parts) + ["out: Any = None" if annotated else "out=None"]
        return f"{self.name}({', '.join(parts)})"

    def description(self) -> str:
        """The text that help() shows below the signature."""
        fields = "\n".join(f"{title}: {text}" for title, text in self.fields.items() if text)
        return f"{self.doc}\n\n{fields}".strip()

    def stub(self) -> str:
        """The op's line in a .pyi file."""
        results = [output.annotation for output in self.returned] or ["None"]
        result = results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]"
        return f"def {self.signature(annotated=True)} -> {result}: ..."


def as_returned(results: Sequence[Any]) -> Any:
    """Turns a value for each output into what an op returns: one value, a tuple, or None."""
    return results[0] if len(results) == 1 else tuple(results) if results else None


def by_output(returned: Any, count: int) -> list[Any]:
    """The opposite of `as_returned`."""
    return [returned] if count == 1 else list(returned or ())


def as_out(wanted: Sequence[Any]) -> Any:
    """The `out=` that skips the outputs that are not wanted: (True, False) gives (None, False)."""

    def entry(want: Any) -> Any:
        return (None if want else False) if isinstance(want, bool) else list(map(entry, want))

    return as_returned(list(map(entry, wanted)))


def _source(value: object, in_stub: bool) -> str:
    """A default value as Python source."""
    if isinstance(value, list):
        entries = [_source(entry, in_stub) for entry in value]
        return "..." if "..." in entries else f"[{', '.join(entries)}]"
    if isinstance(value, float) and not math.isfinite(value):
        # Infinity and NaN have no literal. inspect can evaluate math.inf in a signature, but a stub
        # would have to import math.
        return (
            "..." if in_stub else str(value).replace("inf", "math.inf").replace("nan", "math.nan")
        )
    return ascii(value)  # inspect reads a builtin's signature as ASCII
