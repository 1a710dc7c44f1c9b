"""The limits of src/formula/formula.h, and how the compiler's work grows below them."""

import re

import ext_tensor as et
import pytest
import torch
from support.builds import needs_nvcc
from support.formulas import build_formulas, compile_formulas, gradients_of
from torch.testing import assert_close


def op_of(body, inputs="", name="f"):
    return f"op {name}(x: float64[..., H]{inputs}) -> (y: float64[..., H]) {{\n{body}\n}}\n"


def each(pattern, count, separator=""):
    """The pattern for each `i` from 1 to the count; `h` is the number before."""
    return separator.join(pattern.format(i=i, h=i - 1) for i in range(1, count + 1))


def chain(step, count, inputs="", first="x"):
    """An op that takes a step many times. In the step, `@` is the value so far."""
    steps = each("z{i} = " + step.replace("@", "z{h}") + ";\n", count)
    return op_of(f"z0 = {first};\n{steps}y = z{count};", inputs)


def nested_helpers(step, count):
    helpers = each("def h{i}(a) = " + step.replace("@", "h{h}") + ";\n", count)
    return "def h0(a) = sin(a);\n" + helpers + op_of(f"y = h{count}(x);")


COPY = op_of("y = x;")
SEED = ", seed: int64[]"

# A text of any size, the greatest size that is taken, and words of the refusal of the next.
LIMITS = {
    "bytes": (lambda n: COPY.ljust(n), 2**20, "up to 1048576 bytes; split it"),
    "ops": (lambda n: "".join(op_of("y = x;", name=f"f{i}") for i in range(n)), 64, "up to 64 ops"),
    "helpers": (lambda n: each("def h{i}() = 1;\n", n) + COPY, 256, "up to 256 helpers"),
    "parameters of a helper": (
        lambda n: f"def h({each('a{i}', n, ', ')}) = 1;\n" + COPY,
        16,
        "up to 16 parameters",
    ),
    "arguments": (
        lambda n: f"def h({each('a{i}', 16, ', ')}) = 1;" + op_of(f"y = h({each('x', n, ', ')});"),
        16,
        "up to 16 arguments",
    ),
    "name": (lambda n: op_of("y = x;", name="f" * n), 64, "up to 64 characters"),
    "parentheses": (lambda n: op_of(f"y = {'(' * n}x{')' * n};"), 199, "more than 200 deep"),
    "signs": (lambda n: op_of(f"y = {'-' * n}x;"), 199, "more than 200 deep"),
    "calls": (lambda n: op_of(f"y = {'sin(' * n}x{')' * n};"), 199, "more than 200 deep"),
    "branches": (lambda n: op_of(f"y = {'x ? 1 : ' * n}x;"), 199, "more than 200 deep"),
    "operations": (lambda n: op_of(f"y = x{' + x' * n};"), 1999, "more than 2000 operations"),
    "statements": (lambda n: op_of(each("z{i} = x;", n) + "y = x;"), 1999, "up to 2000 statements"),
    "draws": (lambda n: chain("@ + uniform(seed)", n, SEED), 16, "up to 16 times"),
    "params": (
        lambda n: f"op f(x: mut T[*]{each(', a{i}: float', n)}) {{ x = x; }}",
        31,
        "up to 32 inputs, attributes and outputs",
    ),
    "params of the gradient": (
        lambda n: op_of("y = x;", each(", a{i}: float32[H]", n)),
        14,
        "f_grad would have 33 inputs, attributes and outputs, but the limit is 32",
    ),
    "type variables": (
        lambda n: op_of("y = x;", each(", a{i}: T{i}[H]", n)),
        8,
        "up to 8 type variables",
    ),
    "values": (
        lambda n: op_of(f"y = stop_gradient({each('sum(x + {i})', n, ' * ')});"),
        157,
        "more than 160 tensors, reductions and constants",
    ),
    "passes": (lambda n: chain("@ - mean(@)", n), 7, "9 passes over a row"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_is_reached_and_then_refused_with_its_figure(limit, tmp_path):
    text_of, most, words = LIMITS[limit]
    assert compile_formulas(text_of(most), tmp_path).message == ""
    message = compile_formulas(text_of(most + 1), tmp_path).message
    assert re.match(r"f\.op:\d+:\d+: ", message)
    assert words in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param(op_of(f"y = {'(' * 10**6}"), "more than 200 deep", id="parentheses"),
        pytest.param(op_of(f"y = x{'+x' * 400_000};"), "2000 operations", id="one long sum"),
        pytest.param(op_of(f"y = x{'[0]' * 300_000};"), "2000 operations", id="indices"),
        pytest.param(nested_helpers("@(@(a))", 200), "2000 operations", id="doubling terms"),
        pytest.param(
            nested_helpers("- -" * 90 + "@(a)", 200), "2000 operations", id="deep helpers"
        ),
        pytest.param(
            op_of(each("z{i} = " + "1 * " * 40 + "x;", 1500) + "y = x;"),
            "more than 50000 steps",
            id="terms that vanish",
        ),
        pytest.param(
            op_of(f"z = x{' + x' * 900};" + each("e{i} = z[0];", 1000) + "y = x;"),
            "more than 50000 steps",
            id="one entry of a long term, many times",
        ),
    ],
)
def test_what_is_far_past_a_limit_is_refused_before_the_stack_or_the_time_runs_out(
    text, words, tmp_path
):
    assert words in compile_formulas(text, tmp_path).message


# Written out as a tree, each of these would double with every step.
GROWTHS = {
    "shared terms": lambda n: chain("@ * sin(@)", n),
    "branches": lambda n: chain("@ > {i} ? sin(@) : @", n),
    "conditions": lambda n: chain("@ > 0 && x < {i} || @ < -1 ? max(@, x) : abs(@)", n // 2),
    "integers": lambda n: chain("abs(@ - {i})", n, first="column"),
    "guarded entries": lambda n: chain("@ > {i} ? @ + x[0] : @", n),
    "an entry of them all": lambda n: chain("@ * sin(@)", n, first="stop_gradient(x)").replace(
        f"z{n};", f"z{n}[0];"
    ),
    "helpers": lambda n: nested_helpers("@(a) * @(a)", n),
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_the_code_grows_in_step_with_the_formula(growth, tmp_path):
    small, large = (len(compile_formulas(GROWTHS[growth](n), tmp_path).stages) for n in (60, 240))
    assert 2 * small < large < 5 * small  # four times, and the longer names


@pytest.mark.slow
def test_a_formula_near_the_limits_builds_and_is_right(device):
    """It has 8 passes in each direction, over 100 values, and over 1,000 operations."""
    means = each("mean(abs(x - {i} / 32))", 32, " + ")
    rounds = each("c{i} = c{h} - mean(c{h} * c{h}) / 8;\n", 6)
    steps = each("z{i} = z{h} * 0.5 + abs(x * {i} - 1);\n", 140)
    op = build_formulas(
        op_of(f"c0 = x + ({means}) / 32;\n{rounds}z0 = x;\n{steps}y = z140 * c6;")
    ).f

    def reference(x):
        c, z = x + sum((x - i / 32).abs().mean(-1, keepdim=True) for i in range(1, 33)) / 32, x
        for _ in range(6):
            c = c - (c * c).mean(-1, keepdim=True) / 8
        for i in range(1, 141):
            z = z * 0.5 + (x * i - 1).abs()
        return z * c

    x = torch.randn(3, 50, dtype=torch.float64, device=device) / 4
    assert_close(op(x), reference(x), rtol=1e-11, atol=1e-11)
    assert_close(gradients_of(op, x), gradients_of(reference, x), rtol=1e-11, atol=1e-11)


@needs_nvcc
@pytest.mark.slow
def test_a_gpu_keeps_many_sums_in_registers(tmp_path):
    """A kernel whose state is left in memory is right, but many times slower."""
    source = tmp_path / "many.op"
    source.write_text(
        "op many_sums(x: float16[..., H]) -> (y: nograd float16[..., H]) "
        f"{{ y = x * ({each('sum(x + {i})', 40, ' + ')}); }}"
    )
    with pytest.warns(UserWarning, match="ptxas info") as report:
        et.build(source, cuda=True, cuda_flags=["-Xptxas=-v"])
    stacks = re.findall(r"(\d+) bytes stack frame", str(report[0].message))
    assert max(map(int, stacks)) < 1024
