"""An op's declaration as the runtime parsed it, and the signature and text that follow from it."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

# A mark ("_", "?", "*" or "..."), or a sum of terms, each a number and the names it multiplies.
Dim = str | list[tuple[int, list[str]]]
Shape = tuple[Any, ...]  # of ints, or of a host's symbols

_ANNOTATIONS = {"bool": "bool", "int": "int", "float": "float", "string": "str", "choice": "str"}


class Param(NamedTuple):
    name: str
    kind: str  # input, output, bool, int, float, string, dtype or choice
    is_list: bool
    strided: bool
    optional: bool
    mutated: bool
    shape_only: bool
    broadcast: bool
    nograd: bool
    saved: bool
    same_as: str | None  # the other gradient that an output equals
    symbol: str | None  # the dim that a list's length, or an int's value, gives
    min_length: int
    max_length: int
    type_variable: str | None
    dtypes: list[str]  # allowed besides the variable's
    dims: list[Dim]
    choices: list[str]
    default: Any  # None if there is none
    read_if: str | None  # the attribute that decides whether an input's values are read
    readers: list[str]  # the choices of that, or else the outputs, that alone read them

    @property
    def is_required(self) -> bool:
        return self.default is None and not self.optional

    @property
    def is_open(self) -> bool:
        return "?" in self.dims

    @property
    def has_samples(self) -> bool:
        return "..." in self.dims

    def open_dims(self, ndim: int) -> list[int]:
        """Where each `?` stands in a shape of that rank."""
        variadic = next((i for i, dim in enumerate(self.dims) if dim in ("*", "...")), ndim)
        spare = ndim - len(self.dims)
        return [i + spare * (i > variadic) for i, dim in enumerate(self.dims) if dim == "?"]

    def entries(self, value: Any) -> list[Any]:
        """What a call gives for this param, as a list, which is empty if it is absent."""
        return [] if value is None else list(value) if self.is_list else [value]

    def map(self, function: Callable[[Any], Any], value: Any) -> Any:
        """Applies a function to each entry of a value that is there."""
        if value is None:
            return None
        if self.is_list:
            return [None if entry is None else function(entry) for entry in value]
        return function(value)

    @property
    def annotation(self) -> str:
        one = _ANNOTATIONS.get(self.kind, "Any")
        if self.kind == "output":
            return f"list[{one}]" if self.is_list else one
        return f"Sequence[{one}]" + " | None" * self.optional if self.is_list else one


class Declaration(NamedTuple):
    handle: object
    name: str
    doc: str
    fields: dict[str, str | None]  # the text of each, by its title
    has_cpu: bool
    has_gpu: bool
    has_shape_rule: bool
    pointwise: bool
    rowwise: bool
    columnwise: bool
    positional: bool
    deterministic: bool
    params: list[Param]
    types: dict[str, list[str]]
    is_gradient: bool

    @classmethod
    def parse(cls, described: dict[str, Any], siblings: list[str]) -> "Declaration":
        """`siblings` names all the ops of its library."""
        name, params = described["name"], [Param(**param) for param in described["params"]]
        is_gradient = name.endswith("_grad") and name.removesuffix("_grad") in siblings
        as_given = cls(**described, is_gradient=is_gradient)
        return as_given._replace(params=params, types=dict(described["types"]))

    @property
    def arguments(self) -> list[Param]:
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
        """Whether a vmap can be one call, with the batch as a first dim of `...`. `varying` names
        the arguments that are batched, and the outputs that are computed."""
        concerned = [param for param in self.params if param.name in varying or param.mutated]
        return self.rowwise and not self.positional and all(p.has_samples for p in concerned)

    def lined_up(self, param: Param, shape: Shape, ranks: dict[str, int]) -> Shape:
        """An input's shape with every declared dim, some of which a `broadcast` one may lack.
        `ranks` has those of the inputs that are there."""
        if not param.broadcast:
            return shape
        whole = next(
            p for p in self.inputs if p.has_samples and p.name in ranks and not p.broadcast
        )
        rank = ranks[whole.name] - len(whole.dims) + len(param.dims)
        return (1,) * (rank - len(shape)) + shape

    def signature(self, annotated: bool = False) -> str:
        """As Python source. From a required argument after a default on, they go by keyword."""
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
        fields = "\n".join(f"{title}: {text}" for title, text in self.fields.items() if text)
        return f"{self.doc}\n\n{fields}".strip()

    def stub(self) -> str:
        results = [output.annotation for output in self.returned] or ["None"]
        result = results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]"
        return f"def {self.signature(annotated=True)} -> {result}: ..."


def as_returned(results: Sequence[Any]) -> Any:
    """What an op returns, from a value for each output."""
    return results[0] if len(results) == 1 else tuple(results) if results else None


def by_output(returned: Any, count: int) -> list[Any]:
    """The opposite of `as_returned`."""
    return [returned] if count == 1 else list(returned or ())


def as_out(wanted: Sequence[Any]) -> Any:
    """The `out=` that skips what is not wanted."""

    def entry(want: Any) -> Any:
        return (None if want else False) if isinstance(want, bool) else list(map(entry, want))

    return as_returned(list(map(entry, wanted)))


def _source(value: object, in_stub: bool) -> str:
    if isinstance(value, list):
        entries = [_source(entry, in_stub) for entry in value]
        return "..." if "..." in entries else f"[{', '.join(entries)}]"
    if isinstance(value, float) and not math.isfinite(value):
        # It has no literal. inspect looks a module up for itself, but a stub would need an import.
        return (
            "..." if in_stub else str(value).replace("inf", "math.inf").replace("nan", "math.nan")
        )
    return ascii(value)  # inspect reads a builtin's signature as ASCII
