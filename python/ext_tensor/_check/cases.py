"""Makes calls from a declaration. A call is a set of named choices, so it can be made smaller."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._declaration import Declaration, Param
from . import floats
from .memory import EXPANDED, LAYOUTS, MISALIGNED, OFFSET, PLAIN, SLICED, TRANSPOSED
from .values import EPSILONS, Array, Value

T = TypeVar("T")
Choices = dict[str, int]  # the position of each among its options, of which the first is simplest

# On and around the widths of vectors, warps and blocks, and then enough to start threads.
SMALL_SIZES = [0, 1, 2, 3, 4, 5, 7, 8]
SIZES = [*SMALL_SIZES, 9, 16, 17, 31, 32, 33, 64, 65, 128, 129, 255, 257, 1024, 1025, 4099]
SIZES += [16385, 70001]
_ATTRIBUTES: dict[str, list[Any]] = {
    "bool": [False, True],
    "int": [1, 2, 3, 7, 0, -1],
    "float": [0.5, 2.0, 0.01],
    "string": ["text", ""],
}
# Shapes that broadcast to another: all of it, its last dims, and it with some dims set to 1.
_BROADCAST_FORMS = ["same", "last", "ones"]


class Unfit(Exception):
    """The choices don't make a call, or make too large a one."""


class Turn(NamedTuple):
    """What is not left to chance, so that every seed covers it. Calls take each kind of values in
    turn. The last calls are long: they give each dim in turn a large size, in each dtype."""

    number: int
    is_long: bool


class Draws:
    """Makes choices at random, or repeats the given ones."""

    def __init__(self, seed: int, budget: int, given: Choices | None) -> None:
        self.seed, self.budget, self.given = seed, budget, given
        self.made: Choices = {}
        self.planned: Choices = {}  # taken in place of a random choice
        self.random = random.Random(seed)

    def follow(self, turn: Turn, op: Declaration) -> None:
        if not turn.is_long:
            self.planned["values"] = turn.number % len(floats.KINDS)
            return
        rehearsal = _Rehearsal(self.seed, self.budget, None)
        rehearsal.planned = {"rank of ...": 1, "rank of *": 2}
        with suppress(Unfit):
            make_case(op, rehearsal)
        names = list(rehearsal.sizes) or [""]
        dtypes = max(map(len, op.types.values()), default=1)
        lap, step = divmod(turn.number, dtypes * len(names))
        within = sum(size <= self.budget for size in SIZES)
        # The first lap has the largest size, and the later ones leave room for a few rows.
        self.planned = rehearsal.made | {name: 1 + min(lap, 2) for name in names}
        self.planned[names[step // dtypes]] = within - 1 - min(lap, 2)
        self.planned |= {f"type {name}": step % len(each) for name, each in op.types.items()}
        self.planned["values"] = 0 if lap == 0 else self.random.randrange(len(floats.KINDS))

    def pick(self, name: str, options: Sequence[T], simplest: float = 0.0) -> T:
        """The first option has an extra chance of `simplest`."""
        first = self.random.random() < simplest
        return self._choose(name, options, 0 if first else self.random.randrange(len(options)))

    def size(self, name: str) -> int:
        """Mostly small, but often as large as may be, since that is where threads start."""
        within = sum(size <= self.budget for size in SIZES)
        small, large = self.random.randrange(len(SMALL_SIZES)), self.random.randrange(within)
        return self._choose(
            name, SIZES, self.random.choices([small, large, within - 1], [3, 2, 1])[0]
        )

    def _choose(self, name: str, options: Sequence[T], at_random: int) -> T:
        position = (
            self.planned.get(name, at_random) if self.given is None else self.given.get(name, 0)
        )
        return options[min(self.made.setdefault(name, position), len(options) - 1)]

    def generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])


class _Rehearsal(Draws):
    """Finds which sizes a call has."""

    def __init__(self, seed: int, budget: int, given: Choices | None) -> None:
        super().__init__(seed, budget, given)
        self.sizes: dict[str, None] = {}

    def size(self, name: str) -> int:
        self.sizes[name] = None
        return 1


def entries(param: Param, argument: Any) -> Iterator[tuple[str, Any]]:
    """The label and value of an argument, or of each entry if it is a list. None is left out."""
    listed = enumerate(argument) if param.is_list and argument is not None else [(-1, argument)]
    return ((label_of(param.name, k), each) for k, each in listed if each is not None)


def label_of(name: str, entry: int) -> str:
    return name if entry < 0 else f"{name}[{entry}]"


def map_entries(param: Param, argument: Any, function: Callable[[str, Any], Any]) -> Any:
    mapped = [function(label, each) for label, each in entries(param, argument)]
    return None if argument is None else mapped if param.is_list else mapped[0]


@dataclass
class Case:
    op: Declaration
    arguments: dict[str, Any]  # a tensor is a Value, and an absent one None
    layouts: dict[str, str] = field(default_factory=dict)  # by label; "out" is the outputs'

    def tensors(self) -> dict[str, Value]:
        return dict(pair for p in self.op.inputs for pair in entries(p, self.arguments[p.name]))

    @property
    def size(self) -> int:
        """Of the largest input."""
        return max((value.size for value in self.tensors().values()), default=0)

    def with_floats(self, change: Callable[[Value], Value]) -> "Case":
        def entry(_: str, value: Value) -> Value:
            return change(value) if value.dtype in EPSILONS else value

        inputs = {p.name: map_entries(p, self.arguments[p.name], entry) for p in self.op.inputs}
        return Case(self.op, self.arguments | inputs)

    def as_numpy(self) -> dict[str, Any]:
        plain = {
            p.name: map_entries(p, self.arguments[p.name], lambda _, v: v.numbers())
            for p in self.op.inputs
        }
        return self.arguments | plain

    def lay_out(self, draws: Draws) -> "Case":
        for param in self.op.inputs:
            for label, value in entries(param, self.arguments[param.name]):
                layout = draws.pick(f"layout of {label}", _layouts_of(param), simplest=0.2)
                repeats = value.size and value.shape and (value.bits == value.bits[:1]).all()
                self.layouts[label] = layout if layout != EXPANDED or repeats else PLAIN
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
    if param.mutated and not param.strided:
        return [PLAIN, OFFSET]
    return [each for each in LAYOUTS if not (param.mutated and each in (EXPANDED, MISALIGNED))]


def kind_of_values(draws: Draws) -> str:
    return draws.pick("values", floats.KINDS)


class _Maker:
    def __init__(self, op: Declaration, draws: Draws) -> None:
        self.op, self.draws = op, draws
        self.symbols: dict[str, int] = {}
        self.values, self.has_floats = kind_of_values(draws), False

    def labels(self, param: Param) -> list[str]:
        if not param.is_list:
            return [param.name]
        lengths = [n for n in (0, 1, 2, 3, 5) if param.min_length <= n <= param.max_length]
        length = param.min_length
        if param.symbol:
            length = self.symbols.setdefault(param.symbol, self.draws.pick(param.symbol, lengths))
        return [label_of(param.name, k) for k in range(length)]

    def dtype(self, param: Param, label: str) -> str:
        options = list(param.dtypes)
        if variable := param.type_variable:
            familiar = sorted(self.op.types[variable], key=lambda dtype: dtype != "float32")
            options.insert(0, self.draws.pick(f"type {variable}", familiar))
        return self.draws.pick(f"dtype of {label}", options)

    def attribute(self, param: Param) -> Any:
        if param.default is not None and self.draws.pick(f"default {param.name}", [True, False]):
            values = param.default if param.is_list else [param.default]
        elif param.kind == "dtype":
            values = [self.dtype(param, label) for label in self.labels(param)]
        else:
            options = param.choices or _ATTRIBUTES[param.kind]
            values = [self.draws.pick(f"value of {label}", options) for label in self.labels(param)]
        if param.symbol:
            self.symbols[param.symbol] = len(values) if param.is_list else values[0]
        return values if param.is_list else values[0]

    def free_dims(self, name: str) -> list[int]:
        rank = self.draws.pick(f"rank of {name}", range(4))
        return [self.draws.size(f"dim {d} of {name}") for d in range(rank)]

    def rest(self, param: Param, label: str) -> list[int]:
        """A `*` is mostly related to the others: equal, or in some way broadcast."""
        common = self.free_dims("*")
        if not self.op.pointwise or self.op.has_shape_rule:
            return self.related(label, common, [*_BROADCAST_FORMS, "one dim", "own"])
        return common if param.mutated else self.related(label, common, _BROADCAST_FORMS)

    def related(self, label: str, common: list[int], forms: list[str]) -> list[int]:
        form = self.draws.pick(f"form of {label}", forms, 0.3)
        if form == "last":
            return common[self.draws.pick(f"start of {label}", range(1, 4)) :]
        if form == "ones":
            return [self.draws.pick(f"keep {d} of {label}", [n, 1]) for d, n in enumerate(common)]
        if form == "one dim":
            return [self.draws.pick(f"which of {label}", [1, *common])]
        return common if form == "same" else self.free_dims(label)

    def symbol(self, name: str) -> int:
        return self.symbols[name] if name in self.symbols else self.draws.size(name)

    def shape(self, param: Param, label: str) -> list[int]:
        shape = []
        for d, dim in enumerate(param.dims):
            if not isinstance(dim, str):
                shape.append(sum(n * math.prod(map(self.symbol, names)) for n, names in dim))
            elif dim == "_":
                shape.append(self.draws.size(f"dim {d} of {label}"))
            else:
                shape += self.free_dims("...") if dim == "..." else self.rest(param, label)
        # Were an empty tensor's other dims not counted, they could make a huge output.
        if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) > self.draws.budget:
            raise Unfit
        return self.related(label, shape, _BROADCAST_FORMS) if param.broadcast else shape

    def numbers(self, label: str, dtype: str, shape: list[int], rows: int) -> Array:
        """Integers are often ids or offsets, into `rows` rows, or columns, of another input."""
        rng = self.draws.generator(label)
        if dtype in EPSILONS:
            # The first input has the call's kind of values, and the others may.
            follows = not self.has_floats or self.draws.pick(f"extreme {label}", [False, True])
            kind = self.values if follows or self.values in floats.ORDINARY else floats.NORMAL
            self.has_floats = True
            real = floats.draw(kind, rng, shape)
            if "complex" not in dtype:
                return real
            return np.stack([real, floats.draw(kind, rng, shape)], -1).view(complex).reshape(shape)
        style = self.draws.pick("integers", ["zeros", "ids", "offsets", "any"])
        if dtype == "bool" or style != "offsets" or len(shape) != 1 or self.op.rowwise:
            low, high = {"zeros": (0, 1), "any": (-9, 100)}.get(style, (0, max(rows, 1)))
            return np.asarray(rng.integers(*((0, 2) if dtype == "bool" else (low, high)), shape))
        offsets = np.sort(rng.integers(0, rows + 1, shape))
        offsets[-1:], offsets[:1] = rows, 0
        return offsets

    def arguments(self) -> dict[str, Any]:
        made = {p.name: self.attribute(p) for p in self.op.arguments if p.kind != "input"}
        given = [
            p for p in self.op.inputs if not p.optional or self.draws.pick(f"with {p.name}", [0, 1])
        ]
        labels = {p.name: self.labels(p) for p in given}
        plans = {
            p.name: [(k, self.dtype(p, k), self.shape(p, k)) for k in labels[p.name]] for p in given
        }
        tables = next((plan for plan in plans.values() if plan and plan[0][1] in EPSILONS), [])
        for param in given:
            values = []
            for k, (label, dtype, shape) in enumerate(plans[param.name]):
                table = tables[k % len(tables)][2] if tables else []
                indexed = -1 if self.op.rowwise else 0  # as no sample may read another's row
                numbers = self.numbers(label, dtype, shape, table[indexed] if table else 4)
                if (
                    numbers.ndim
                    and self.draws.pick(f"layout of {label}", _layouts_of(param), 0.2) == EXPANDED
                ):
                    numbers[...] = numbers[:1]
                values.append(Value.of(dtype, numbers))
            made[param.name] = values if param.is_list else values[0]
        return {param.name: made.get(param.name) for param in self.op.arguments}


def make_case(op: Declaration, draws: Draws) -> Case:
    return Case(op, _Maker(op, draws).arguments())
