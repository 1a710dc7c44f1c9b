"""Makes up a call of an op from its declaration: dtypes, shapes, attributes, values and layouts."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._declaration import Declaration, Param
from . import floats
from .draws import Draws
from .labels import entries, label_of, map_entries
from .memory import EXPANDED, LAYOUTS, MISALIGNED, OFFSET, PLAIN, SLICED, TRANSPOSED
from .values import EPSILONS, PACKED, SCALE, Array, Value

# The values that are tried for each kind of attribute.
_ATTRIBUTES: dict[str, list[Any]] = {
    "bool": [False, True],
    "int": [1, 2, 3, 7, 0, -1],
    "float": [0.5, 2.0, 0.01],
    "string": ["text", ""],
}
# Ways to make a shape that broadcasts to another. From [4, 5, 6], "same" gives [4, 5, 6], "last"
# may give [5, 6], and "ones" may give [4, 1, 6].
_BROADCAST_FORMS = ["same", "last", "ones"]


class Unfit(Exception):
    """The choices don't make a valid call, or make too large a one. Another is tried instead."""


@dataclass
class Case:
    """One call of an op. Its str() is how a report shows it."""

    op: Declaration
    arguments: dict[str, Any]  # a tensor is a Value, and an absent one None
    layouts: dict[str, str] = field(default_factory=dict)  # by label, or "out"; absent if plain

    def tensors(self) -> dict[str, Value]:
        """The inputs that are given, by label."""
        return dict(pair for p in self.op.inputs for pair in entries(p, self.arguments[p.name]))

    @property
    def size(self) -> int:
        """The number of elements in the largest input."""
        return max((value.size for value in self.tensors().values()), default=0)

    def with_floats(self, change: Callable[[Value], Value]) -> "Case":
        """The same call, with `change` applied to each float or complex input."""

        def entry(_: str, value: Value) -> Value:
            return change(value) if value.dtype in EPSILONS else value

        inputs = {p.name: map_entries(p, self.arguments[p.name], entry) for p in self.op.inputs}
        return Case(self.op, self.arguments | inputs)

    def as_numpy(self) -> dict[str, Any]:
        """The arguments with each tensor as a NumPy array, for an author's hints."""
        plain = {
            p.name: map_entries(p, self.arguments[p.name], lambda _, v: v.numbers())
            for p in self.op.inputs
        }
        return self.arguments | plain

    def lay_out(self, draws: Draws) -> "Case":
        """Chooses how each input, and the outputs, will lie in memory."""
        for param in self.op.inputs:
            for label, value in entries(param, self.arguments[param.name]):
                layout = draws.pick(f"layout of {label}", _layouts_of(param), simplest=0.2)
                # A stride of 0 can hold only a tensor that is the same all along its first dim.
                can_expand = value.size and value.shape and (value.bits == value.bits[:1]).all()
                self.layouts[label] = layout if layout != EXPANDED or can_expand else PLAIN
        if self.op.outputs:
            self.layouts["out"] = draws.pick("layout of out", [PLAIN, OFFSET, TRANSPOSED, SLICED])
        self.layouts = {label: each for label, each in self.layouts.items() if each != PLAIN}
        return self

    def __str__(self) -> str:
        def shown(label: str, value: Value) -> str:
            return f"{value} {self.layouts.get(label, '')}".strip()

        lines = []
        for param in self.op.arguments:
            text = argument = self.arguments[param.name]
            if param.kind == "input" and argument is not None:
                text = map_entries(param, argument, shown)
                text = f"[{', '.join(text)}]" if param.is_list else text
            lines.append(f"{param.name}={text if param.kind == 'input' else repr(text)}")
        lines += [f"out={self.layouts['out']}"] if "out" in self.layouts else []
        return (
            f"{self.op.name}("
            + "".join(f"\n    {line}," for line in lines)
            + "\n" * bool(lines)
            + ")"
        )


def _layouts_of(param: Param) -> list[str]:
    """The layouts to try. An input that is written in place can't be a copy, so it has fewer."""
    if param.mutated and not param.strided:
        return [PLAIN, OFFSET]
    return [each for each in LAYOUTS if not (param.mutated and each in (EXPANDED, MISALIGNED))]


def kind_of_values(draws: Draws) -> str:
    """Which of `floats.KINDS` this call has."""
    return draws.pick("values", floats.KINDS)


class _ArgumentMaker:
    """Makes the arguments of one call. Named dims and type variables agree between them."""

    def __init__(self, op: Declaration, draws: Draws) -> None:
        self.op, self.draws = op, draws
        self.named_dims: dict[str, int] = {}  # the dims that list lengths and int attributes fix
        self.values, self.has_floats = kind_of_values(draws), False

    def labels(self, param: Param) -> list[str]:
        """A label for each of a param's entries. For a list, this chooses its length."""
        if not param.is_list:
            return [param.name]
        lengths = [n for n in (0, 1, 2, 3, 5) if param.min_length <= n <= param.max_length]
        length = param.min_length
        if param.named_dim:
            length = self.named_dims.setdefault(
                param.named_dim, self.draws.pick(param.named_dim, lengths)
            )
        return [label_of(param.name, k) for k in range(length)]

    def dtype(self, param: Param, label: str) -> str:
        options = list(param.dtypes)
        if variable := param.type_variable:
            float32_first = sorted(self.op.types[variable], key=lambda dtype: dtype != "float32")
            options.insert(0, self.draws.pick(f"type {variable}", float32_first))
        return self.draws.pick(f"dtype of {label}", options)

    def attribute(self, param: Param) -> Any:
        if param.default is not None and self.draws.pick(f"default {param.name}", [True, False]):
            values = param.default if param.is_list else [param.default]
        elif param.kind == "dtype":
            values = [self.dtype(param, label) for label in self.labels(param)]
        else:
            options = param.choices or _ATTRIBUTES[param.kind]
            values = [self.draws.pick(f"value of {label}", options) for label in self.labels(param)]
        if param.named_dim:
            self.named_dims[param.named_dim] = len(values) if param.is_list else values[0]
        return values if param.is_list else values[0]

    def free_dims(self, name: str) -> list[int]:
        """Up to three dims, of any size."""
        rank = self.draws.pick(f"rank of {name}", range(4))
        return [self.draws.size(f"dim {d} of {name}") for d in range(rank)]

    def star_dims(self, param: Param, label: str) -> list[int]:
        """The dims that a `*` stands for.

        Most ops want these to be equal in all inputs, or to broadcast, so they are mostly made from
        one common shape.
        """
        common = self.free_dims("*")
        if not self.op.pointwise or self.op.has_shape_rule:
            return self.related_shape(label, common, [*_BROADCAST_FORMS, "one dim", "own"])
        return common if param.mutated else self.related_shape(label, common, _BROADCAST_FORMS)

    def related_shape(self, label: str, common: list[int], forms: list[str]) -> list[int]:
        """A shape made from `common` in one of the given ways."""
        form = self.draws.pick(f"form of {label}", forms, 0.3)
        if form == "last":
            return common[self.draws.pick(f"start of {label}", range(1, 4)) :]
        if form == "ones":
            return [self.draws.pick(f"keep {d} of {label}", [n, 1]) for d, n in enumerate(common)]
        if form == "one dim":
            return [self.draws.pick(f"which of {label}", [1, *common])]
        return common if form == "same" else self.free_dims(label)

    def size_of_dim(self, name: str) -> int:
        return self.named_dims[name] if name in self.named_dims else self.draws.size(name)

    def shape(self, param: Param, label: str) -> list[int]:
        shape = []
        for d, dim in enumerate(param.dims):
            if not isinstance(dim, str):
                shape.append(sum(n * math.prod(map(self.size_of_dim, names)) for n, names in dim))
            elif dim == "_":
                shape.append(self.draws.size(f"dim {d} of {label}"))
            else:
                shape += self.free_dims("...") if dim == "..." else self.star_dims(param, label)
        # A dim of 0 counts as 1 here, since an empty input's other dims could make a huge output.
        if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) > self.draws.budget:
            raise Unfit
        return self.related_shape(label, shape, _BROADCAST_FORMS) if param.broadcast else shape

    def numbers(self, label: str, dtype: str, shape: list[int], rows: int) -> Array:
        """The values of one input.

        Integers are often ids or offsets into another input. So they are often drawn to be valid as
        those, for an input with `rows` rows.
        """
        rng = self.draws.generator(label)
        if dtype in EPSILONS:
            # The first float input has the call's kind of values. If that kind is extreme, each
            # later one has either it or normal values.
            has_the_kind = not self.has_floats or self.draws.pick(f"extreme {label}", [False, True])
            kind = self.values if has_the_kind or self.values in floats.ORDINARY else floats.NORMAL
            self.has_floats = True
            real = floats.draw(kind, rng, shape)
            if "complex" not in dtype:
                return real
            return np.stack([real, floats.draw(kind, rng, shape)], -1).view(complex).reshape(shape)
        if dtype == SCALE:
            return np.asarray(2.0 ** rng.integers(-8, 9, shape))
        if dtype == PACKED:
            return np.asarray(rng.integers(256, size=shape))
        style = self.draws.pick("integers", ["zeros", "ids", "offsets", "any"])
        if dtype == "bool" or style != "offsets" or len(shape) != 1 or self.op.rowwise:
            low, high = {"zeros": (0, 1), "any": (-9, 100)}.get(style, (0, max(rows, 1)))
            return np.asarray(rng.integers(*((0, 2) if dtype == "bool" else (low, high)), shape))
        offsets = np.sort(rng.integers(0, rows + 1, shape))
        offsets[-1:], offsets[:1] = rows, 0
        return offsets

    def arguments(self) -> dict[str, Any]:
        """Attributes come first, as they may fix dims. Then come shapes, and then values."""
        made = {p.name: self.attribute(p) for p in self.op.arguments if p.kind != "input"}
        given = [
            p for p in self.op.inputs if not p.optional or self.draws.pick(f"with {p.name}", [0, 1])
        ]
        labels = {p.name: self.labels(p) for p in given}
        specs = {
            p.name: [(k, self.dtype(p, k), self.shape(p, k)) for k in labels[p.name]] for p in given
        }
        # Integer inputs are taken to index the first float input.
        tables = next((spec for spec in specs.values() if spec and spec[0][1] in EPSILONS), [])
        for param in given:
            values = []
            for k, (label, dtype, shape) in enumerate(specs[param.name]):
                table = tables[k % len(tables)][2] if tables else []
                # In a rowwise op no sample may read another's row, so ids must be of columns.
                indexed_dim = -1 if self.op.rowwise else 0
                numbers = self.numbers(label, dtype, shape, table[indexed_dim] if table else 4)
                if (
                    numbers.ndim
                    and self.draws.pick(f"layout of {label}", _layouts_of(param), 0.2) == EXPANDED
                ):
                    numbers[...] = numbers[:1]  # so that `Case.lay_out` can give it a stride of 0
                values.append(Value.of(dtype, numbers))
            made[param.name] = values if param.is_list else values[0]
        return {param.name: made.get(param.name) for param in self.op.arguments}


def make_case(op: Declaration, draws: Draws) -> Case:
    """Makes a call, with every tensor contiguous. It may raise Unfit."""
    return Case(op, _ArgumentMaker(op, draws).arguments())


class Schedule(NamedTuple):
    """The part of a call that is not left to chance, so that every seed covers the same ground.

    The ordinary calls go through the kinds of values, one for each `number`. The long calls come
    last. They make one dim as large as the budget allows, and go through each dim in each dtype.
    """

    number: int
    is_long: bool


class _SizeRecorder(Draws):
    """Notes the names of the sizes that a call asks for, and answers 1 to each."""

    def __init__(self, seed: int, budget: int) -> None:
        super().__init__(seed, budget, None)
        self.size_names: dict[str, None] = {}  # a set that keeps its order

    def size(self, name: str) -> int:
        self.size_names[name] = None
        return 1


def plan_choices(draws: Draws, schedule: Schedule, op: Declaration) -> None:
    """Fixes those of the choices that the schedule decides. Call it before `make_case`."""
    if not schedule.is_long:
        draws.planned["values"] = schedule.number % len(floats.KINDS)
        return
    # Which sizes a call has depends on its other choices, so a dry run makes those first.
    dry_run = _SizeRecorder(draws.seed, draws.budget)
    dry_run.planned = {"rank of ...": 1, "rank of *": 2}
    with suppress(Unfit):
        make_case(op, dry_run)
    names = list(dry_run.size_names) or [""]
    dtype_count = max(map(len, op.types.values()), default=1)
    cycle, step = divmod(schedule.number, dtype_count * len(names))
    # In the first cycle the long dim has the largest size, and the others are 1. In later ones they
    # are 2 and then 3, and the long dim is shorter, to leave room for that.
    shift = min(cycle, 2)
    draws.planned = dry_run.made | dict.fromkeys(names, 1 + shift)
    draws.planned[names[step // dtype_count]] = draws.largest_size_index - shift
    draws.planned |= {f"type {name}": step % len(each) for name, each in op.types.items()}
    draws.planned["values"] = 0 if cycle == 0 else draws.random.randrange(len(floats.KINDS))
