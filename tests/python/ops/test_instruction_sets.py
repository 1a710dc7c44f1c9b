"""The tests of CPU kernels again, on each other instruction set that this CPU has.

The library picks its instruction set as it loads, so each one needs a new process.
"""

import os
import subprocess
import sys

import ext_tensor as et
import pytest
from support.instruction_sets import ISAS, skip_unless_the_cpu_has
from support.paths import PYTHON_TESTS
from support.processes import run_python

pytestmark = pytest.mark.slow

KERNEL_TESTS = [
    "formulas/test_dtypes.py",
    "ops/test_cast.py",
    "ops/test_determinism.py",
    "ops/test_elementwise.py",
    "ops/test_elementwise_grad.py",
    "ops/test_emb_layernorm.py",
    "ops/test_emb_layernorm_grad.py",
    "ops/test_embedding_pool.py",
    "ops/test_layouts.py",
    "ops/test_prelu.py",
    "ops/test_prelu_grad.py",
    "ops/test_properties.py",
    "ops/test_quantized.py",
    "ops/test_random_views.py",
    "ops/test_sequence_pool.py",
    "ops/test_sequence_pool_grad.py",
    "sdk/test_rows.py",
]
PRINT_ISA = "import ext_tensor as et; print(et.cpu_isa())"


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa != et.cpu_isa()])
def test_the_kernel_tests_pass_on_another_instruction_set(isa):
    skip_unless_the_cpu_has(isa)
    assert run_python(PRINT_ISA, EXT_TENSOR_ISA=isa) == isa
    files = [PYTHON_TESTS / name for name in KERNEL_TESTS]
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
