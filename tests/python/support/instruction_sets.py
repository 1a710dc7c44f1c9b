"""The instruction sets that CPU kernels are compiled for, and which of them this CPU has."""

import functools

import pytest

from support.processes import run_python

ISAS = ["baseline", "avx2", "avx512"]


@functools.cache
def _best_isa():
    return run_python("import ext_tensor as et; print(et.cpu_isa())", EXT_TENSOR_ISA="")


def skip_unless_the_cpu_has(isa):
    if ISAS.index(isa) > ISAS.index(_best_isa()):
        pytest.skip(f"this CPU lacks {isa}")
