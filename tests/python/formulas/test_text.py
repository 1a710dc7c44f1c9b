"""Whatever the names, comments and line ends of a .op file, the code made of it is sound."""

import inspect
import os
import subprocess
from math import inf

import ext_tensor as et
import pytest
import torch
from support.builds import needs_clang, needs_nvcc
from support.formulas import STRICT_FLAGS, build_formulas, compile_formulas, gradients_of
from support.wild_formulas import wild_formula

# ruff: noqa: SIM905

# Keywords of C and C++, macros of the C library and of GCC, and names that generated code uses.
AWKWARD_NAMES = """
int double static typedef template this new xor EOF NULL NAN errno stdin linux I exp real call
PART PARTS EXT_ROW EXT_COLUMN ext_call INT64_C threadIdx v1 op_f_constants f_op width
""".split()


def awkward_op(name, x, dim, attribute, local, y):
    return f"""
op {name}({x}: float32[..., {dim}], {attribute}: float) -> ({y}: float32[..., {dim}]) {{
  {local} = {x} * {attribute};
  {y} = {local} * sum({local}) + {dim};
}}"""


def awkward_ops():
    """Each name is once an op's, an input's, a dim's, an attribute's, a local's and an output's."""
    names = AWKWARD_NAMES * 2
    return [names[i : i + 6] for i in range(len(AWKWARD_NAMES))]


@pytest.mark.slow
def test_any_name_is_only_a_name():
    library = build_formulas("".join(awkward_op(*names) for names in awkward_ops()), cuda=False)
    x = torch.tensor([1.0, 2])
    for name, x_name, _, attribute, *_ in awkward_ops():
        op = getattr(library, name)
        assert op(**{x_name: x, attribute: 2}).tolist() == [14, 26]
        assert gradients_of(lambda x, op=op: op(x, 2), x)[0].tolist() == [24, 24]


@pytest.mark.slow
@needs_nvcc
def test_nvcc_takes_any_name_and_any_constant_with_no_warning(tmp_path):
    text = "".join(awkward_op(*names) for names in awkward_ops())
    text += """op extreme(x: float32[..., H]) -> (y: nograd float32[..., H]) {
      y = sum(x) / 0 + x * 1e300 + x * 1e-60 + (column == column);
    }"""
    last_kernel = compile_formulas(text, tmp_path).cuda.count("EXT_ROW_KERNEL(") - 1
    parts = [f"-DEXT_FORMULA_PARTS={last_kernel + 1}", f"-DEXT_FORMULA_PART={last_kernel}"]
    command = ["nvcc", "-std=c++17", "-ptx", "-arch=sm_80", f"-I{et.get_include()}", *parts]
    done = subprocess.run([*command, "made.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def wild(tmp_path_factory):
    """Those that have no mistake."""
    folder = tmp_path_factory.mktemp("wild")
    texts = [wild_formula(seed) for seed in range(150)]
    return [text for text in texts if not compile_formulas(text, folder).message]


@pytest.mark.slow
def test_what_the_compiler_takes_builds_with_no_warning_and_loads(wild):
    library = build_formulas("".join(wild), cuda=False)
    assert len([name for name in library.__all__ if not name.endswith("_grad")]) == len(wild) > 30


@pytest.mark.slow
@needs_clang
def test_clang_has_no_warning_either(wild, tmp_path):
    always = "op same(n: int8[*]) -> (y: bool[*]) { y = n == n || (n & 2) == 1 || n < 1 << 40; }"
    compile_formulas("".join(wild) + always, tmp_path)
    command = ["clang", "-fsyntax-only", "-Wall", *STRICT_FLAGS, f"-I{et.get_include()}", "made.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


# What stands above an op, and the doc that it should give.
COMMENTS = [
    (b'// "Quoted", \\n, %s %n, ??/ and @ x @.\n', '"Quoted", \\n, %s %n, ??/ and @ x @.'),
    (b"// A */ in it, and a last \\\n", "A */ in it, and a last \\"),
    (b'// "}; int stray;\n', '"}; int stray;'),
    ("// Größe, 7\x017\n".encode(), "Größe, 7\x017"),
    (b"// Latin-1: caf\xe9\n", "Latin-1: caf\N{REPLACEMENT CHARACTER}"),
    (b"// One,\n//\n//   and two.\n", "One,\n\n  and two."),
    (b"/** One,\n * and two.\n */\n", "One,\nand two."),
    (b"// Of the file.\n\n/* Of the op. */ ", "Of the op."),
    (b"// Too far above.\n\n", ""),
    (b"def h(a) = a; // Of the helper.\n", ""),
]


def test_the_comment_above_an_op_is_its_doc_whatever_it_holds():
    text = b"".join(
        comment + b"op f%d(x: int8[*]) -> (y: int8[*]) { y = /* op g( */ x; }\n" % number
        for number, (comment, _) in enumerate(COMMENTS)
    )
    library = build_formulas(text, cuda=False)
    docs = [getattr(library, f"f{number}").__doc__ for number in range(len(COMMENTS))]
    assert [doc.partition("Inputs:")[0].strip() for doc in docs] == [doc for _, doc in COMMENTS]


def test_defaults_reach_python_with_every_digit():
    library = build_formulas(
        """op f(x: int8[*], a: float = 0.30000000000000004, b: float = -inf, c: float = 2,
                n: int = -9223372036854775807, on: bool = false) -> (y: int8[*]) { y = x; }""",
        cuda=False,
    )
    defaults = [each.default for each in inspect.signature(library.f).parameters.values()]
    assert defaults[1:-1] == [0.1 + 0.2, -inf, 2, 1 - 2**63, False]


PLAIN = "// Doubles\n// x.\nop f(x: T[*])\n    -> (y: T[*]) {\n  y = 2 * x; // twice\n}\n"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\N{BYTE ORDER MARK}" + text,
        lambda text: text.replace("\n", " \t\n").rstrip(),
    ],
    ids=["CRLF", "CR", "byte order mark", "trailing spaces"],
)
def test_a_file_as_another_editor_saves_it_gives_the_same_code_and_positions(saved, tmp_path):
    assert compile_formulas(saved(PLAIN), tmp_path) == compile_formulas(PLAIN, tmp_path)
    for wrong, place in [(PLAIN.replace("* x", "* z"), "5:11"), ("op 1", "1:4")]:
        assert compile_formulas(saved(wrong), tmp_path).message.startswith(f"f.op:{place}: ")


@pytest.mark.slow
def test_a_file_may_have_any_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / os.fsdecode(b'-a "b" $c;\\\n\xe9') / "-My ops.v2.OP"
    path.parent.mkdir()
    path.write_text(PLAIN.replace("T[*]", "int8[*]"))
    library = et.build(path.relative_to(tmp_path), flags=["-O0"])
    assert library.name == "_My_ops_v2"
    assert library.f(torch.tensor([4], dtype=torch.int8)).tolist() == [8]
