"""The examples of docs/serving.md that test_examples.py can't run, as they need more software."""

import textwrap
from pathlib import Path

import pytest
from support.manual import fenced_blocks, page, run_page
from support.paths import ROOT

PAGE = page("serving.md")
LEFT_TO_THIS_TEST = f"test={Path(__file__).name}"


@pytest.mark.slow
def test_the_model_exports_to_onnx_and_runs(tmp_path):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    whole = tmp_path / "serving.md"
    whole.write_text(PAGE.replace(f"```python {LEFT_TO_THIS_TEST}", "```python"))
    run_page(whole, tmp_path)
    assert (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("language", "program"), [("c", "onnx/run_model.c"), ("cpp", "aoti/run_package.cpp")]
)
def test_an_excerpt_is_part_of_a_program_that_other_tests_run(language, program):
    (excerpt,) = (
        block.code
        for block in fenced_blocks(PAGE)
        if block.language == language and "test" in block.words
    )
    assert textwrap.indent(excerpt, "  ") in (ROOT / "examples" / program).read_text()
