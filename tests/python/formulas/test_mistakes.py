"""Each mistake in a .op file is reported with its line and column, and with a remedy."""

import ext_tensor as et
import pytest
from support.formulas import assert_refused_at_mark, compile_formulas


def in_body(text):
    return (
        "def square(a) = a * a;\n"
        "op f(x: T[..., H], r: T[...], t: int64[...], scale: float, d: O) -> (y: T[..., H]) {\n"
        f"  {text}\n}}\n"
    )


def pointwise(text):
    return f"op f(x: T[*], t: int64[*], seed: int64[]) -> (y: T[*]) {{\n  {text}\n}}"


def with_inputs(text, outputs="y: T[..., H]", rest=""):
    return f"op f({text})\n  -> ({outputs}) {rest} {{ y = x; }}"


def after_x(text, **others):
    return with_inputs(f"x: T[..., H], {text}", **others)


def copy_named(name):
    return f"op {name}(x: T[*]) -> (y: T[*]) {{ y = x; }}\n"


# Each text has a § where the caret belongs, and is followed by words of its remedy.
IN_TOKENS = [
    (in_body("y = x §** 2;"), "pow(a, b)"),
    (in_body("y = x§.sum();"), "call a function as sum(x)"),
    (in_body("y = x; §# note"), "a comment starts with //"),
    (in_body("/* é */ y = x §\N{MULTIPLICATION SIGN} x;"), "in ASCII"),
    (in_body('y = §"x";'), "only names, numbers and C's operators"),
    (in_body("y = 2§x;"), "to multiply, write *"),
    (in_body("y = §010;"), "leave out the leading 0"),
    (in_body("y = §9223372036854775808;"), "add .0"),
    (in_body("y = §1e999;"), "write inf"),
    (in_body("y = x; §/* open"), "close it with */"),
]
IN_SYNTAX = [
    ("// nothing\n§", "write one, as in op twice"),
    ("§#include <math.h>", "a comment starts with //"),
    ("§float f(float x) { return x; }", "expected 'op' or 'def', as in"),
    (in_body("y = x§"), "expected ';' to end the statement"),
    (in_body("y = (x + 1§;"), "to close the '('"),
    (in_body("y = x + §;"), "expected a number, a name or '('"),
    (in_body("y = x > 0 ? x§;"), "as in c ? a : b"),
    (in_body("y = 0 < x §< 1;"), "write a < b && b < c"),
    (in_body("y = sum(x, dim§=1);"), "always runs along the row"),
    (in_body("y = max(x §x);"), "expected ',' or ')'"),
    (in_body("y = x[0§:2];"), "there are no slices"),
    (in_body("§if (x > 0) y = x;"), "write c ? a : b"),
    (in_body("§for (;;) y = x;"), "hand-written kernel"),
    (in_body("§return x;"), "assign each output by its name"),
    (in_body("§y[t] = 1;"), "y = column == t ? a : b"),
    (in_body("§float z = x;"), "a name needs no type"),
    (in_body("§y += x;"), "with a plain ="),
    ("op f(x: T[*]) -> (y: T[*]) { y = x;§", "or the '}' that ends the op"),
    ("op f(x: T[*]) -> §y: T[*] { y = x; }", "around the outputs"),
    ("def g(a§: float) = a;", "a helper's parameters have no types"),
    ("def g(a, §a) = a;", "rename one"),
    ("def g(a) §{ return a; }", "as in def square(x) = x * x;"),
    ("def g(a) = a;\ndef §g(a, b) = a;", "rename this one"),
]
IN_SIGNATURES = [
    (after_x("w§"), "as in x: T[..., H] or eps: float"),
    (after_x("w: §flaot32[H]"), "did you mean 'float32'?"),
    (after_x("w: §half[H]"), "such as float32 or int64, or a type variable"),
    (after_x("w: §complex64[H]"), "hand-written kernel"),
    (after_x("w: §uint64[H]"), "with reals and with int64"),
    (after_x("w: T | §U[H]"), "leave this one out"),
    (after_x("§w: T | int8[H]"), "write an op for each"),
    (after_x("w: T[§K]"), "which is H here; two need a hand-written kernel"),
    (after_x("w: T§[N, H]"), "a shape is [..., H], [...], [H], [] or [*]"),
    (after_x("w: T§[..., 2 * H]"), "hand-written kernel"),
    (after_x("w: §list(N) T[H]"), "hand-written kernel"),
    (after_x("mode: §string"), "hand-written kernel"),
    (after_x("eps: §double"), "an attribute is a float, an int or a bool"),
    (after_x("n: int = §0.5"), "declare n as float"),
    (after_x("eps: float = §tiny"), "expected a number, inf, true or false"),
    (after_x("eps: float, §w: T[H]"), "move w before eps"),
    (after_x("w: optional T[H]§"), "as in optional T[H] = 0"),
    (after_x("w: T[H] §= 0"), "write optional before its type"),
    (after_x("w: optional int8[H] = §0.5"), "write one such as 0"),
    (after_x("w: §nograd T[H]"), "write stop_gradient(x)"),
    (after_x("§w: broadcast T[H]"), "leave it out"),
    (after_x("§w: mut broadcast T[..., H]"), "leave that out"),
    (after_x("§w: mut T[H]"), "a sum over rows needs a hand-written kernel"),
    (after_x("§d: O = int8"), "list that after 'where'"),
    (with_inputs("§x: T[..., H], w: T[*]"), "for rows write [..., H]"),
    (with_inputs("x: T[..., H]", "y: §mut T[..., H]"), "is for inputs; leave it out"),
    (with_inputs("x: T[..., H]", "§y: T[]"), "must be [..., H] or [...]"),
    (with_inputs("x: T[..., H]", "§y: T | float32[...]"), "one dtype, or one type variable"),
    (with_inputs("x: T[..., H]", "§y: U[...]"), "use it for an input that is not optional"),
    (with_inputs("x: T[..., H]", rest="where §U: float32"), "leave it out"),
    (with_inputs("x: T[..., H]", rest="where T: float32; §T: float64"), "leave it out"),
    ("op §f(x: T[*]) { z = x; }", "or declare an input mut"),
    ("op §f(x: broadcast T[..., H]) -> (y: T[...]) { y = sum(x); }", "add an input [..., H]"),
    ("op §f(x: T[...]) -> (y: T[..., H]) { y = x; }", "add an input [..., H]"),
]
IN_NAMES = [
    (after_x("§lambda: float"), "a keyword in Python; choose another name"),
    (with_inputs("x: T[..., H]", "y: T[..., H], §in: T[...]"), "a keyword in Python"),
    (with_inputs("x: T[..., H]", "§out: T[..., H]"), "choose another"),
    (with_inputs("x: T[..., H]", "§x: T[..., H]"), "declare it mut"),
    (after_x("§row_stats: T[...]"), "choose another"),
    (after_x("§x_grad: T[...]"), "the gradient of x takes this name; choose another"),
    (after_x("§H: float"), "names a type or a dim too; choose another"),
    (after_x("§T: float"), "names a type or a dim too; choose another"),
    *[(copy_named(f"§{name}"), "choose another") for name in ["ext", "name", "path", "None", "_f"]],
    (copy_named("f") + copy_named("§f"), "rename this one"),
    (copy_named("f_grad") + copy_named("§f"), "rename one"),
    (copy_named("f") + copy_named("§f_grad_grad"), "rename one"),
]
IN_BODIES = [
    (in_body("y = x * §scael;"), "did you mean 'scale'?"),
    (in_body("y = §z; z = x;"), "assign it on an earlier line"),
    (in_body("y = §y + 1;"), "assign it on an earlier line"),
    (in_body("y = x * §d;"), "as in T(x)"),
    (in_body("y = §sigmiod(x);"), "did you mean 'sigmoid'?"),
    (in_body("y = §sqare(x);"), "did you mean 'square'?"),
    (in_body("y = §cumsum(x);"), "define it with def"),
    (in_body("y = §times(x, x);"), "define it with def"),
    (in_body("y = §exp(x, 2);"), "exp takes 1 argument, but has 2 here"),
    (in_body("y = §square();"), "square takes 1 argument, but has 0 here"),
    (in_body("y = §mean(x, -1);"), "mean takes 1 argument, but has 2 here"),
    (in_body("y = x §^ 2;"), "for a power write pow(a, b)"),
    (in_body("y = x §& x;"), "write &&"),
    (in_body("y = §~(x > 0);"), "write !"),
    (in_body("y = x§[r];"), "write int64(t)"),
    (in_body("y = x§[column];"), "hand-written kernel"),
    (in_body("y = r§[t];"), "leave the index out"),
    (in_body("y = §lgamma(x);"), "wrap it in stop_gradient"),
    (in_body("y = x; §y = x;"), "give this value another name"),
    (in_body("§x = 2 * x; y = x;"), "declare it mut"),
    (in_body("§H = 2; y = x;"), "choose another name"),
    (in_body("y = x * §uniform(t);"), "seed: int64[]"),
    (pointwise("y = §uniform(seed + 1);"), "seed: int64[], as it is"),
    (pointwise("y = §var(x);"), "'var' works along a row, but this op has none; declare"),
    (pointwise("y = §column;"), "declare its tensors as T[..., H]"),
    (pointwise("y = x§[t];"), "declare x as T[..., H]"),
    ("op f(x: T[*]) -> (y: T[*]) { z = x; §}", "add y = ...;"),
    ("op f(x: T[..., H]) -> (y: T[...]) { §y = x; }", "reduce it, as with sum(...)"),
    ("op f(x: T[*], b: optional U[*] = 0) -> (y: T[*]) { y = §U(x); }", "not optional"),
    ("def g(a) = a * §scale;\n" + in_body("y = g(x);"), "pass it to the helper"),
    ("def g(a) = h(a);\ndef h(a) = §g(a);\n" + in_body("y = g(x);"), "write the steps out"),
]


@pytest.mark.parametrize(
    ("text", "remedy"),
    IN_TOKENS + IN_SYNTAX + IN_SIGNATURES + IN_NAMES + IN_BODIES,
    ids=lambda value: value.partition("§")[2][:20],
)
def test_a_mistake_gets_its_line_its_column_and_a_remedy(text, remedy, tmp_path):
    assert_refused_at_mark(text, remedy, tmp_path)


def test_a_long_line_is_shown_around_the_mistake(tmp_path):
    text = in_body(f"y = {'x + ' * 100}wrong{' + x' * 100};")
    first, shown, caret = compile_formulas(text, tmp_path).message.splitlines()
    assert first.startswith("f.op:3:407: ")
    assert len(shown) < 200
    assert shown[caret.index("^") :].startswith("wrong + x")


def test_a_file_in_utf_16_is_told_from_one_with_mistakes(tmp_path):
    message = compile_formulas(copy_named("f").encode("utf-16"), tmp_path).message
    assert message.startswith("f.op:1:1: ")
    assert "save it as UTF-8" in message


def test_the_builder_raises_the_message_with_the_files_own_path(tmp_path):
    path = tmp_path / "wrong.op"
    path.write_text(in_body("y = x * scael;"))
    with pytest.raises(RuntimeError) as caught:
        et.build(path)
    assert f"{path}:3:11: 'scael' has no value here" in str(caught.value)
    assert str(caught.value).endswith("\n    y = x * scael;\n            ^")
