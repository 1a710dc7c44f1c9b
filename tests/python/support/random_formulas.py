"""Makes random formulas, each with a twin: the same computation in PyTorch.

The twin computes in float64, on tensors that all broadcast to `[..., H]`, so a value of the whole
row has a last dim of 1. It can also add noise to each result that would be rounded, to show how far
rounding may move the outputs of that particular formula.
"""

import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

CALL, ROW, ELEMENT = range(3)  # what a value varies with


class Operand(NamedTuple):
    kind: str  # "real", "integer" or "bool"
    level: int
    declared: str


ATTRIBUTES = {
    "alpha": Operand("real", CALL, "float"),
    "count": Operand("integer", CALL, "int"),
    "flag": Operand("bool", CALL, "bool"),
}
ROW_OPERANDS = {
    "x": Operand("real", ELEMENT, "T[..., H]"),
    "t": Operand("integer", ROW, "int64[...]"),
    "u": Operand("real", ELEMENT, "T[..., H]"),
    "wide": Operand("real", ELEMENT, "float32[..., H]"),
    "gate": Operand("real", ELEMENT, "broadcast T[..., H]"),
    "r": Operand("real", ROW, "T[...]"),
    "shared": Operand("real", ROW, "broadcast T[...]"),
    "w": Operand("real", ELEMENT, "T[H]"),
    "s": Operand("real", ROW, "T[]"),
    "n": Operand("integer", ELEMENT, "int32[..., H]"),
    "k": Operand("integer", ELEMENT, "int8[H]"),
    "keep": Operand("bool", ELEMENT, "broadcast bool[..., H]"),
    "live": Operand("bool", ROW, "bool[...]"),
    "bias": Operand("real", ELEMENT, "optional T[H] = 0.5"),
    "skip": Operand("real", ELEMENT, "optional T[..., H] = 0"),
    "shift": Operand("real", ROW, "optional T[...] = -1"),
}
POINTWISE_OPERANDS = {
    "x": Operand("real", ELEMENT, "T[*]"),
    "u": Operand("real", ELEMENT, "T[*]"),
    "v": Operand("real", ELEMENT, "T[*]"),
    "wide": Operand("real", ELEMENT, "float32[*]"),
    "s": Operand("real", ROW, "T[]"),
    "n": Operand("integer", ELEMENT, "int64[*]"),
    "k": Operand("integer", ELEMENT, "int16[*]"),
    "keep": Operand("bool", ELEMENT, "bool[*]"),
    "bias": Operand("real", ELEMENT, "optional T[*] = 0.5"),
    "skip": Operand("real", ELEMENT, "optional T[*] = 0"),
}

HELPERS = """
def squash(a) = a * rsqrt(1 + a * a);
def blend(a, b, c) = a + sigmoid(c) * squash(b - a);
def centred(a) = a - mean(a);
"""


def clamp(a: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """The gradient passes at the two ends, on which PyTorch's releases differ."""
    return torch.where(a < low, low, torch.where(a > high, high, a))


# These are defined for all operands.
FUNCTIONS = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({} * {})": operator.mul,
    "({} / (1.5 + cos({})))": lambda a, b: a / (1.5 + b.cos()),
    "exp(-abs({}))": lambda a: (-a.abs()).exp(),
    "log(2 + sin({}))": lambda a: (2 + a.sin()).log(),
    "pow({}, 2)": lambda a: a * a,
    "pow(1 + sigmoid({}), tanh({}))": lambda a, b: (1 + a.sigmoid()) ** b.tanh(),
    "tanh({})": torch.tanh,
    "erf({})": torch.erf,
    "softplus({})": lambda a: torch.logaddexp(a, torch.zeros(())),
    "squash({})": lambda a: a * (1 + a * a).rsqrt(),
    "blend({}, {}, {})": lambda a, b, c: a + c.sigmoid() * (b - a) * (1 + (b - a) ** 2).rsqrt(),
}
UNROUNDED_FUNCTIONS = {
    "(-{})": operator.neg,
    "abs({})": torch.abs,
    "max({}, {})": torch.maximum,
    "min({}, {})": torch.minimum,
    "clamp({}, -0.75, 1.25)": lambda a: clamp(a, -0.75, 1.25),
    "floor({})": torch.floor,
    "stop_gradient({})": torch.detach,
}
INTEGER_FUNCTIONS = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({} * {} % 7)": lambda a, b: (a * b).fmod(7),
    "({} & {})": operator.and_,
    "(-{})": operator.neg,
    "abs({})": torch.abs,
    "max({}, {})": torch.maximum,
}
LOGIC = {"({} && {})": operator.and_, "({} || {})": operator.or_, "(!{})": operator.invert}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# Each is NaN or infinite, and so is its derivative, for some operands that are not above 0.25.
HAZARDS = {
    "log({})": torch.log,
    "sqrt({})": torch.sqrt,
    "(1 / max({}, 0))": torch.reciprocal,
    "pow({}, 1.5)": lambda a: a**1.5,
}
REDUCTIONS = {
    "sum": lambda a: a.sum(-1, keepdim=True),
    "mean": lambda a: a.mean(-1, keepdim=True),
    "var": lambda a: a.var(-1, keepdim=True, correction=0),
    "logsumexp": lambda a: a.logsumexp(-1, keepdim=True),
    "max": lambda a: a.amax(-1, keepdim=True),
    "min": lambda a: a.amin(-1, keepdim=True),
}
# The longest chain of reductions in which each needs the result of the one before. Each takes a
# pass over the row, and a gradient may need as many again.
MAX_PASSES = 3


class Disturbance(torch.autograd.Function):
    """Multiplies a value by one factor, and its gradient by another."""

    @staticmethod
    def forward(context, value, forward_factor, backward_factor):
        context.factor = backward_factor
        return value * forward_factor

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None, None


@dataclass
class Evaluation:
    """The state of one evaluation of a twin.

    `noise` is the largest relative error to add, and may be negative.
    """

    values: dict[str, torch.Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    noise: float
    generator: torch.Generator

    def rounded(self, value: torch.Tensor) -> torch.Tensor:
        draws = torch.rand((2, *value.shape), dtype=torch.float64, generator=self.generator)
        return Disturbance.apply(value, *(1 + self.noise * (2 * draws - 1)))


class Term(NamedTuple):
    """An expression, as text and as its twin. `passes` is its longest chain of reductions."""

    text: str
    kind: str
    level: int
    twin: Callable[[Evaluation], torch.Tensor]
    passes: int = 0


def joined(pattern: str, kind: str, function: Callable, *parts: Term, rounds: bool = False) -> Term:
    def twin(evaluation: Evaluation) -> torch.Tensor:
        result = function(*(part.twin(evaluation) for part in parts))
        return evaluation.rounded(result) if rounds else result

    text = pattern.format(*(part.text for part in parts))
    return Term(text, kind, max(p.level for p in parts), twin, max(p.passes for p in parts))


def named(name: str, kind: str, level: int, passes: int = 0) -> Term:
    return Term(name, kind, level, lambda evaluation: evaluation.values[name], passes)


def constant(value: float) -> Term:
    kind = "real" if isinstance(value, float) else "integer"
    dtype = torch.float64 if kind == "real" else torch.int64
    return Term(repr(value), kind, CALL, lambda evaluation: torch.tensor(value, dtype=dtype))


class Limits(NamedTuple):
    """The limits on a term that is still to be made."""

    depth: int
    level: int
    passes: int = MAX_PASSES
    guarded: tuple[Term, ...] = ()  # terms that are valid only in the current branch

    def inner(self, **changes: object) -> "Limits":
        return self._replace(depth=self.depth - 1, **changes)

    def along_row(self, passes: int) -> "Limits":
        """A reduction or an index reads other elements, whose branches may have gone otherwise."""
        guarded = tuple(term for term in self.guarded if term.level < ELEMENT)
        return self.inner(level=ELEMENT, passes=passes, guarded=guarded)


@dataclass
class Formula:
    name: str
    narrow: str  # the dtype that T may be, besides float64
    is_pointwise: bool
    operands: dict[str, Operand]
    statements: dict[str, Term] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)  # how each is declared

    @property
    def text(self) -> str:
        inputs = ", ".join(f"{name}: {each.declared}" for name, each in self.operands.items())
        outputs = ", ".join(f"{name}: {declared}" for name, declared in self.outputs.items())
        body = "".join(f"  {name} = {term.text};\n" for name, term in self.statements.items())
        types = f"where T: {self.narrow} | float64"
        return f"op {self.name}({inputs})\n    -> ({outputs}) {types} {{\n{body}}}\n"

    def twin(self, evaluation: Evaluation) -> list[torch.Tensor]:
        for name, term in self.statements.items():
            evaluation.values[name] = term.twin(evaluation)
        return [
            evaluation.values[name].expand(*evaluation.shape[:-1], 1).squeeze(-1)
            if declared.endswith("[...]")
            else evaluation.values[name].expand(evaluation.shape)
            for name, declared in self.outputs.items()
        ]


class FormulaWriter:
    """Writes one formula."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.has_rows = seed % 4 != 3
        table = ROW_OPERANDS if self.has_rows else POINTWISE_OPERANDS
        chosen = {"x", *self.random.sample(list(table), 5), *(["t"] * self.has_rows)}
        operands = {name: table[name] for name in table if name in chosen} | ATTRIBUTES
        narrow = self.random.choice(["float32", "bfloat16"])
        self.formula = Formula(f"random_{seed}", narrow, not self.has_rows, operands)
        self.names = [named(name, each.kind, each.level) for name, each in operands.items()]
        if self.has_rows:
            column = Term(
                "column", "integer", ELEMENT, lambda evaluation: torch.arange(evaluation.shape[-1])
            )
            width = Term(
                "H", "integer", CALL, lambda evaluation: torch.tensor(evaluation.shape[-1])
            )
            self.names += [column, width]

    def write(self) -> Formula:
        for number in range(self.random.randint(1, 3)):
            kind = self.random.choice(["real"] * 4 + ["integer", "bool"])
            self.assign(f"local{number}", self.term(kind, Limits(3, self.any_level())))
        for number in range(self.random.randint(1, 3)):
            level = self.any_level()
            shape = "[*]" if not self.has_rows else "[..., H]" if level == ELEMENT else "[...]"
            kind = self.random.choice(["real"] * 4 + ["integer", "bool"]) if number else "real"
            limits = Limits(3, level)
            term = self.term(kind, limits)
            if kind == "real":  # so that few locals go unused
                term = self.arithmetic_of("({} + {})", term, self.leaf(kind, limits))
                term = self.rounded_to_t(term) if self.random.random() < 0.25 else term
            dtype = {"real": "T", "integer": "int64", "bool": "bool"}[kind]
            self.formula.outputs[f"y{number}"] = dtype + shape
            self.assign(f"y{number}", term)
        return self.formula

    def any_level(self) -> int:
        return ROW if self.has_rows and self.random.random() < 0.35 else ELEMENT

    def assign(self, name: str, term: Term) -> None:
        self.formula.statements[name] = term
        self.names += [named(name, term.kind, term.level, term.passes)] * 2

    def term(self, kind: str, limits: Limits) -> Term:
        makers = {
            "real": [self.arithmetic] * 4 + [self.unrounded, self.guard, self.converted] * 2,
            "integer": [self.integer_arithmetic] * 2 + [self.converted],
            "bool": [self.comparison] * 3 + [self.logic] * 2,
        }[kind] + [self.choice, self.leaf]
        if self.has_rows and limits.passes > 0:
            makers += [self.reduction] * (kind != "bool") * (4 if kind == "real" else 2)
            makers += [self.entry]
        return (self.random.choice(makers) if limits.depth > 0 else self.leaf)(kind, limits)

    def leaf(self, kind: str, limits: Limits) -> Term:
        fit = [
            term
            for term in [*self.names, *limits.guarded * 4]
            if term.kind == kind and term.level <= limits.level and term.passes <= limits.passes
        ]
        fit += [term for term in fit if term.level == limits.level] * 2
        if kind != "bool":
            fit.append(constant(self.random.choice([0, 1, 2]) * (0.5 if kind == "real" else 1)))
        return self.random.choice(fit)

    def applied(self, table: dict, kind: str, limits: Limits, rounds: bool = False) -> Term:
        pattern = self.random.choice(list(table))
        parts = [self.term(kind, limits.inner()) for _ in range(pattern.count("{}"))]
        return joined(pattern, kind, table[pattern], *parts, rounds=rounds)

    def arithmetic_of(self, pattern: str, *parts: Term) -> Term:
        return joined(pattern, "real", FUNCTIONS[pattern], *parts, rounds=True)

    def arithmetic(self, kind: str, limits: Limits) -> Term:
        table = dict(list(FUNCTIONS.items())[:3]) if self.random.random() < 0.5 else FUNCTIONS
        return self.applied(table, kind, limits, rounds=True)

    def unrounded(self, kind: str, limits: Limits) -> Term:
        return self.applied(UNROUNDED_FUNCTIONS, kind, limits)

    def integer_arithmetic(self, kind: str, limits: Limits) -> Term:
        return self.applied(INTEGER_FUNCTIONS, kind, limits)

    def logic(self, kind: str, limits: Limits) -> Term:
        return self.applied(LOGIC, kind, limits)

    def comparison(self, kind: str, limits: Limits) -> Term:
        compared = self.random.choice(["real", "real", "integer"])
        table = COMPARISONS | ({"==": operator.eq, "!=": operator.ne} if compared != "real" else {})
        mark = self.random.choice(list(table))
        parts = [self.term(compared, limits.inner()) for _ in range(2)]
        return joined(f"({{}} {mark} {{}})", kind, table[mark], *parts)

    def choice(self, kind: str, limits: Limits) -> Term:
        parts = [self.term(each, limits.inner()) for each in ("bool", kind, kind)]
        return joined("({} ? {} : {})", kind, torch.where, *parts)

    def guard(self, kind: str, limits: Limits) -> Term:
        """A branch that is NaN or infinite where it is not taken. The twin gives it 1 there."""
        tested = self.term(kind, limits.inner(level=min(limits.level, self.any_level())))
        is_safe = joined("{} > 0.25", "bool", lambda a: a > 0.25, tested)
        pattern, function = self.random.choice(list(HAZARDS.items()))
        hazard = joined(
            pattern, kind, lambda a: function(torch.where(a > 0.25, a, 1.0)), tested, rounds=True
        )
        inside = self.term(kind, limits.inner(guarded=(*limits.guarded, hazard)))
        taken = self.arithmetic_of("({} * {})", inside, hazard)
        other = self.term(kind, limits.inner())
        pattern = self.random.choice(["({0} ? {1} : {2})", "(!({0}) ? {2} : {1})"])
        return joined(pattern, kind, torch.where, is_safe, taken, other)

    def rounded_to_t(self, part: Term) -> Term:
        def twin(evaluation: Evaluation) -> torch.Tensor:
            value = part.twin(evaluation)
            return value.detach().to(evaluation.dtype).double() + (value - value.detach())

        return part._replace(text=f"T({part.text})", twin=twin)

    def converted(self, kind: str, limits: Limits) -> Term:
        source = self.random.choice(["real", "integer", "bool"])
        part = self.term(source, limits.inner())
        if kind == "integer":
            return joined("int32({})", kind, torch.Tensor.long, part)
        if source == "real":
            return self.rounded_to_t(part)
        return joined("({} / 4)", kind, lambda a: a.double() / 4, part)

    def reduced(self, name: str, kind: str, function: Callable, part: Term) -> Term:
        def twin(evaluation: Evaluation) -> torch.Tensor:
            terms = part.twin(evaluation).expand(evaluation.shape)
            if kind == "integer" or name in ("max", "min"):
                return function(terms)
            if name == "var" and evaluation.noise:  # the mean is rounded too
                terms = (terms - evaluation.rounded(terms.mean(-1, keepdim=True)).detach()) ** 2
                return evaluation.rounded(evaluation.rounded(terms).mean(-1, keepdim=True))
            return evaluation.rounded(function(evaluation.rounded(terms)))

        return Term(f"{name}({part.text})", kind, ROW, twin, part.passes + 1 + (name == "var"))

    def argmax(self, limits: Limits) -> Term:
        part = self.term(
            self.random.choice(["real", "integer"]), limits.along_row(limits.passes - 1)
        )
        return self.reduced("argmax", "integer", lambda a: a.argmax(-1, keepdim=True), part)

    def reduction(self, kind: str, limits: Limits) -> Term:
        names = ["sum", "max", "min", "argmax"] if kind == "integer" else [*REDUCTIONS, "centred"]
        name = self.random.choice(names)
        if name == "argmax":
            return self.argmax(limits)
        if (name == "var" and limits.passes < 2) or (name == "centred" and limits.level < ELEMENT):
            name = "mean"
        part = self.term(kind, limits.along_row(limits.passes - 1 - (name == "var")))
        if name != "centred":
            return self.reduced(name, kind, REDUCTIONS[name], part)
        mean = self.reduced("mean", kind, REDUCTIONS["mean"], part)
        return joined("centred({0})", kind, operator.sub, part, mean, rounds=True)

    def entry(self, kind: str, limits: Limits) -> Term:
        """`t` is sometimes -1, so it is used in a branch that is not taken then."""
        row = self.term(kind, limits.along_row(limits.passes))
        if row.level < ELEMENT:
            return row
        is_target = self.random.random() < 0.6
        index = named("t", "integer", ROW) if is_target else self.argmax(limits)

        def twin(evaluation: Evaluation) -> torch.Tensor:
            columns = index.twin(evaluation).clamp(min=0).expand(*evaluation.shape[:-1], 1)
            return row.twin(evaluation).expand(evaluation.shape).gather(-1, columns)

        entry = Term(f"({row.text})[{index.text}]", kind, ROW, twin, max(row.passes, index.passes))
        if not is_target:
            return entry
        is_column = joined("{} >= 0", "bool", lambda t: t >= 0, index)
        return joined(
            "({} ? {} : {})", kind, torch.where, is_column, entry, self.leaf(kind, limits)
        )


def random_formula(seed: int) -> Formula:
    return FormulaWriter(seed).write()
