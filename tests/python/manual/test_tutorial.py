"""The tutorial shows the files of examples/, and those files work.

test_examples.py follows the tutorial's steps on the CPU.
"""

import ext_tensor as et
import pytest
import torch
from support.command_line import ext_tensor
from support.manual import blocks, not_in_an_example, page, run_page
from support.paths import EXAMPLES, ROOT
from support.processes import run_python

TUTORIAL = page("tutorial.md")
README = (ROOT / "README.md").read_text()


@pytest.fixture(scope="module")
def rotary():
    files = [EXAMPLES / file for file in ("rotary.c", "rotary_cpu.c", "rotary.cu")]
    return et.build(files, name="tutorial_rotary").rotary


def test_the_tutorials_code_is_the_examples_code():
    shown = blocks(TUTORIAL, "c|cuda|python")
    assert len(shown) >= 10
    assert not_in_an_example(shown) == []


def test_the_readme_opens_with_the_tutorials_formula():
    assert blocks(README, "c")[0] == (EXAMPLES / "norms.op").read_text()


@pytest.mark.slow
@pytest.mark.gpu
def test_following_the_tutorial_with_a_gpu_gives_what_it_shows(tmp_path):
    run_page(ROOT / "docs" / "tutorial.md", tmp_path, gpu=True)


# These two run in a new process, where no other test's library has one of their libraries' names.
@pytest.mark.slow
def test_the_readmes_python_trains_and_saves_the_op():
    checks = """
y = torch.rms_norm(x, (384,), eps=1e-6)
torch.testing.assert_close(weight.grad, y.sum(0))
print(torch.allclose(et.Bound.from_bytes(saved)(x), y))
"""
    code = f"import os; os.chdir({str(EXAMPLES)!r})\n" + blocks(README, "python")[0] + checks
    assert run_python(code) == "True"


@pytest.mark.slow
def test_the_examples_that_the_tutorial_only_names_run():
    says = {
        "swiglu.py": "swiglu matches PyTorch",
        "rms_norm.py": "weight has shape [700], but must be [H], and H is 768 in x",
        "rms_norm_grad.py": "gradients match PyTorch's",
        "nms.py": "nms kept",
    }
    scripts = [str(EXAMPLES / script) for script in says]
    said = run_python(f"import runpy\nfor script in {scripts}: runpy.run_path(script)")
    assert [line for line in says.values() if line not in said] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "ops"),
    [
        ("swiglu.c swiglu_grad.c", 2),
        ("rms_norm.c rms_norm.cu rms_norm_grad.c rms_norm_grad.cu", 2),
        ("nms.c nms.cu", 1),
    ],
    ids=["swiglu", "rms_norm", "nms"],
)
def test_an_example_passes_the_check(files, ops):
    said = ext_tensor("check", *(EXAMPLES / file for file in files.split()))
    assert said.count(": ok, 100 calls") == ops


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("pairs", "start", "step"),
    [(64, 0, 1), (4096, 0, 1), (64, 1, 1), (19, 0, 1), (64, 0, 2)],
    ids=["packed", "wide", "misaligned", "odd", "stepped"],
)
def test_rotary_turns_q_and_k_and_nothing_beside_them(rotary, device, dtype, pairs, start, step):
    def q_and_k(memory):
        heads = memory[..., start : start + 2 * pairs * step : step]
        return heads[:, :40], heads[:, 40:43]

    want, angles = torch.randn(5, 44, 2 * pairs * step + 8).to(dtype), torch.randn(5, 1, pairs)
    got, cos, sin = want.to(device, copy=True), angles.cos(), angles.sin()
    rotary(*q_and_k(got), cos[:, 0].to(device), sin[:, 0].to(device))
    for heads in q_and_k(want):
        a, b = heads.float().chunk(2, dim=2)
        heads.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
    assert torch.equal(got.cpu(), want)
