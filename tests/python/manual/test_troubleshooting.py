"""Each message that docs/troubleshooting.md quotes is the real one.

A message is provoked where any machine can do that. One that needs a GPU, or a machine that lacks
something, is looked for in the source that prints it.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import ext_tensor as et
import pytest
import torch
from support.manual import blocks, page
from support.paths import EXAMPLES, ROOT
from support.processes import run_interpreter

QUOTES = {
    section.partition("\n")[0]: [quote.strip() for quote in blocks(section, "text")]
    for section in page("troubleshooting.md").split("\n### ")[1:]
    if blocks(section, "text")
}

# The files that hold a section's messages, by the section's heading.
IN_THE_SOURCE = {
    "CMake can't find DLPack": "cmake/*.cmake",
    "There is a GPU, but ext_tensor does not use it": "src/cuda/**/*.c",
    "The build warns that it is for the CPU alone": "python/ext_tensor/_build/*.py",
    "There is no driver": "src/cuda/**/*.c",
    "The op has no GPU kernel": "src/dispatch/*.c",
    "The library has no code for this GPU": "src/cuda/**/*.c",
    "An error names an op that ran earlier": "src/cuda/**/*.c",
    "A worker process can't use the GPU": "src/cuda/**/*.c",
    "AOTInductor does not know the op": "tests/python/**/test_aoti.py",  # which provokes it
}


def assert_quoted(heading, *messages):
    for quote, message in zip(QUOTES[heading], messages, strict=True):
        assert re.search(".*".join(map(re.escape, quote.split("..."))), message), message


def error_of(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_each_quote_has_a_test_here():
    provoked = re.findall(r'assert_quoted\(\s*"(.*?)",', Path(__file__).read_text())
    assert QUOTES.keys() - provoked - IN_THE_SOURCE.keys() == set()


@pytest.mark.parametrize("heading", IN_THE_SOURCE)
def test_a_message_is_in_the_source(heading):
    source = "".join(path.read_text() for path in ROOT.glob(IN_THE_SOURCE[heading]))
    source = re.sub(r'"\s+"', "", source)  # joins a string that is continued on the next line
    # A message may be put together from several strings, which meet at a value or after a colon.
    pieces = re.split(r"\.\.\.|: ", "...".join(QUOTES[heading]))
    assert [piece for piece in pieces if piece.strip(" ()") not in source] == []


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="there is a CUDA driver")
def test_a_machine_with_no_driver():
    message = error_of(et.empty, [1], place="cuda")
    if "built without CUDA" in message:
        assert_quoted("There is a GPU, but ext_tensor does not use it", message)
    else:
        assert_quoted("There is no driver", message)


@pytest.fixture
def build_c(tmp_path):
    def build(code):
        source = tmp_path / "ops.c"
        source.write_text(f"#include <ext_tensor/pointwise.h>\n{code}\n")
        return et.build(source, name="troubles_in_c", cuda=False)

    return build


@pytest.fixture(scope="module")
def norms():
    return et.build(EXAMPLES / "norms.op", name="troubles", cuda=False)


def test_a_c_program_that_cannot_find_the_library(tmp_path):
    (tmp_path / "main.c").write_text(
        "int ext_num_threads(void);\nint main() { ext_num_threads(); }"
    )
    link = [f"-L{et.get_library_dir()}", "-lext_tensor"]
    subprocess.run(["cc", "main.c", "-o", "main", *link], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "main"], env={}, capture_output=True, text=True)
    assert_quoted("A C program does not start", done.stderr)


def test_building_with_no_compiler(build_c, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", os.devnull)
    assert_quoted("There is no compiler", error_of(build_c, ""))


def test_mistakes_in_an_op(build_c):
    formula = "op center(x: T[*]) -> (y: T[*]) { y = x - mean(x); }"
    assert_quoted("A formula can't use a reduction", error_of(et.define, formula, cuda=False))
    code = "ext_kernel my_kernel;\nEXT_OP(f) = {.cpu = my_kernel};"
    assert_quoted("A kernel is undefined", error_of(build_c, code))
    code = 'EXT_OP(f) = {.inputs = "x: float32[N]", .outputs = "y: float32[M]"};'
    assert_quoted("An output's dim is unknown", error_of(build_c, code))


def test_files_that_cannot_be_loaded(build_c):
    assert_quoted("The file is not a library", error_of(et.load, EXAMPLES / "norms.op"))
    code = '#undef EXT_ABI_VERSION\n#define EXT_ABI_VERSION 999\nEXT_OP(f) = {.doc = ""};'
    assert_quoted("The library is too new", error_of(build_c, code))


@pytest.mark.slow
def test_two_libraries_of_one_name(tmp_path):
    sources = [tmp_path / folder / "ops.c" for folder in ("one", "two")]
    for source in sources:
        source.parent.mkdir()
        declaration = f'EXT_OP(act) = {{.doc = "{source.parent.name}", .inputs = "x: bool[N]"}};'
        source.write_text(f"#include <ext_tensor.h>\n{declaration}\n")
    code = """import pickle, sys, ext_tensor as et
saved = pickle.dumps(et.build(sys.argv[1], cuda=False).act)
et.build(sys.argv[2], cuda=False)
pickle.loads(saved)"""
    assert_quoted("Two libraries have one name", run_interpreter(["-c", code, *sources]).stderr)


@pytest.mark.slow
def test_bad_calls(norms):
    x, weight = torch.ones(2, 4), torch.ones(4)
    assert_quoted("Shapes do not match", error_of(norms.rms_norm, x, weight[:3]))
    assert_quoted("Dtypes do not match", error_of(norms.rms_norm, x, weight.double()))
    assert_quoted("A number or a list is refused", error_of(norms.rms_norm, x, 2.0))
    assert_quoted("`out=` overlaps an input", error_of(norms.rms_norm, x, weight, out=x))


@pytest.mark.slow
def test_gradients_that_cannot_be_taken(norms, build_c):
    in_c = build_c("""EXT_POINTWISE(twice, (x), 2 * x)
        EXT_OP(clear) = {.inputs = "x: mut float32[N]"};""")
    x, weight = torch.ones(2, 4), torch.ones(4, requires_grad=True)
    assert_quoted("The op has no gradient", error_of(in_c.twice(weight).sum().backward))
    assert_quoted(
        "An in-place call is refused",
        error_of(norms.rms_norm, x, weight, out=torch.empty(2, 4)),
        error_of(in_c.clear, weight),
    )

    loss = norms.rms_norm(x, weight).square().sum()
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    assert_quoted("A second derivative is refused", error_of(gradient.sum().backward))

    loss = norms.rms_norm(x, weight).sum()
    x += 1
    assert_quoted("A tensor changed before the backward", error_of(loss.backward))


@pytest.mark.slow
def test_compiling_without_the_import():
    code = """import ext_tensor as et, torch
torch.compile(lambda x: et.ops.elementwise_add(x, x), backend="eager")(torch.ones(1))"""
    assert_quoted("The graph breaks at an op", run_interpreter(["-c", code]).stderr)


@pytest.mark.slow
def test_restoring_a_bound_op_without_its_library(norms):
    saved = et.bind(norms.rms_norm, weight=torch.ones(4)).to_bytes()
    done = run_interpreter(["-c", f"import ext_tensor as et; et.Bound.from_bytes({saved!r})"])
    assert_quoted("A bound op can't be restored", done.stderr)


def test_an_onnx_session_without_the_ops():
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18, "norms" : 1]>
        model (float[4] x, float[4] weight) => (float[4] y) { y = norms.rms_norm(x, weight) }""")
    message = error_of(onnxruntime.InferenceSession, model.SerializeToString())
    assert_quoted("ONNX Runtime does not know the op", message)
