"""The library picks its instruction set as it loads, so each other one needs a new process."""

import os
import subprocess
import sys
from pathlib import Path

import ext_tensor as et
import pytest
from support import ISAS, run_python, skip_unless_the_cpu_has

pytestmark = pytest.mark.slow

KERNEL_TOPICS = [
    "cast",
    "determinism",
    "elementwise",
    "elementwise_grad",
    "emb_layernorm",
    "emb_layernorm_grad",
    "embedding_pool",
    "formula_dtypes",
    "layouts",
    "random_views",
    "prelu",
    "prelu_grad",
    "properties",
    "quantized",
    "rows",
    "sequence_pool",
    "sequence_pool_grad",
]
PRINT_ISA = "import ext_tensor as et; print(et.cpu_isa())"


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa != et.cpu_isa()])
def test_the_kernel_tests_pass_on_another_instruction_set(isa):
    skip_unless_the_cpu_has(isa)
    assert run_python(PRINT_ISA, EXT_TENSOR_ISA=isa) == isa
    files = [Path(__file__).with_name(f"test_{topic}.py") for topic in KERNEL_TOPICS]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", *files],
        env=os.environ | {"EXT_TENSOR_ISA": isa, "CUDA_VISIBLE_DEVICES": ""},  # so no nvcc runs
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def test_an_unknown_instruction_set_is_named_at_the_first_call():
    code = """
import ext_tensor as et
try:
    et.ops.cast(et.empty((4,)), "int8")
except RuntimeError as error:
    print(error)
"""
    assert "EXT_TENSOR_ISA is 'mmx'" in run_python(code, EXT_TENSOR_ISA="mmx")
