"""Makes up .op files with no regard for their meaning: any signature, names and operators.

Many have a mistake. The rest must become code that compiles with no warning, and then loads.
"""

import random

# ruff: noqa: SIM905

NAMES = ["x", "y", "w", "t", "H", "real", "call", "EOF", "NULL", "int", "this", "_", "v1", "x_grad"]
NAMES += ["out", "lambda", "column", "pi", "exp", "float32", "row_stats_grad", "I", "width", "op"]
TYPES = ["T"] * 6 + ["U", "float32", "float64", "bool", "int8", "int64", "int64", "float8_e5m2"]
CHOICES_OF_TYPES = ["T | float32", "float16 | float32", "bool | uint8", "int16 | uint32"]
WHERE = ["float32 | float64", "bfloat16", "int32 | int64", "bool | int8", "float8_e4m3fn | float16"]
NUMBERS = ["0", "1", "2", "10", "0.0", "0.5", "1e300", "1e-320", "9223372036854775807", "1e16"]
NUMBERS += ["inf", "nan", "true", "false", "pi"]
UNARY = """
- ! ~ abs exp log sqrt rsqrt tanh sigmoid softplus floor round lgamma cos isnan isinf signbit
fabs stop_gradient T float16 float64 int8 int64 bool
""".split()
BINARY = """
+ - * / % < <= > >= == != && || & | ^ << >>
""".split()
CALLS = {"max": 2, "min": 2, "pow": 2, "fmax": 2, "copysign": 2, "atan2": 2, "clamp": 3, "fma": 3}
REDUCTIONS = ["sum", "mean", "var", "max", "min", "argmax", "logsumexp"]


def expression(draw: random.Random, names: list[str], has_rows: bool, depth: int) -> str:
    def inner() -> str:
        return expression(draw, names, has_rows, depth - 1)

    if depth == 0 or draw.random() < 0.15:
        return draw.choice(names if draw.random() < 0.7 else NUMBERS)
    form = draw.randrange(10 if has_rows else 7)
    if form < 2:
        return f"{draw.choice(UNARY)}({inner()})"
    if form < 5:
        left = inner()
        return f"({left} {draw.choice(BINARY)} {left if draw.random() < 0.2 else inner()})"
    if form == 5:
        name = draw.choice(list(CALLS))
        return f"{name}({', '.join(inner() for _ in range(CALLS[name]))})"
    if form == 6:
        return f"({inner()} ? {inner()} : {inner()})"
    if form == 7:
        return f"({inner()} + column)[{draw.choice(['0', f'argmax({inner()})'])}]"
    return f"{draw.choice(REDUCTIONS)}({inner()})"


def wild_formula(seed: int) -> str:
    draw = random.Random(seed)
    unused = draw.sample(NAMES, len(NAMES))
    dim = unused.pop()
    has_rows = draw.random() < 0.6
    shapes = [f"[..., {dim}]", "[...]", f"[{dim}]", "[]"]
    shapes = shapes if has_rows else draw.choice([["[*]", "[*]", "[]"], ["[...]", "[...]", "[]"]])
    inputs, outputs, known, written = [], [], [dim] * has_rows, []
    for number in range(draw.randint(1, 3)):
        name, shape = unused.pop(), draw.choice(shapes) if number else shapes[0]
        qualifier = draw.choice([""] * 5 + ["mut"] + ["optional", "broadcast"] * number)
        dtypes = draw.choice(TYPES + CHOICES_OF_TYPES) if number or seed % 2 else "T"
        default = f" = {draw.choice(['0', '-1', 'true'])}" * (qualifier == "optional")
        inputs.append(f"{name}: {qualifier} {dtypes}{shape}{default}")
        known.append(name)
        written += [name] * (qualifier == "mut")
    if draw.random() < 0.2:
        inputs.append("seed: int64[]")
        known.append("uniform(seed)")
    for _ in range(draw.randrange(3)):
        name, kind = unused.pop(), draw.choice(["float", "float = -inf", "int", "bool = true", "U"])
        inputs.append(f"{name}: {kind}")
        known += [name] * (kind != "U")
    for _ in range(draw.randint(0 if written else 1, 2)):
        written.append(unused.pop())
        qualifier, shape = draw.choice(["", "", "nograd"]), draw.choice([shapes[0], *shapes[:2]])
        outputs.append(f"{written[-1]}: {qualifier} {draw.choice(TYPES)}{shape}")
    body = ""
    for name in [unused.pop(), *written]:
        value = expression(draw, known, has_rows, draw.randint(0, 3))
        body += f"  {name} = {f'T({value})' if draw.random() < 0.2 else value};\n"
        known.append(name)
    where = f"where T: {draw.choice(WHERE)} " * (draw.random() < 0.5)
    return f"op wild_{seed}({', '.join(inputs)}) -> ({', '.join(outputs)}) {where}{{\n{body}}}\n"
