"""Which GPUs a library is built for, and what is said on one that it has no code for."""

import ext_tensor as et
import pytest
import torch
from ext_tensor import _core
from ext_tensor._build import gpus
from support.asserts import refused
from support.builds import needs_nvcc, write, write_pointwise
from support.command_line import ext_tensor

pytestmark = [pytest.mark.slow, needs_nvcc]

NORM = """op norm(x: float32[..., H]) -> (y: nograd float32[..., H]) { y = x / sum(x); }"""
SUPPORTED = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]


def handle_of(library):
    return next(iter(library._declarations.values())).handle


def runs_on(library):
    def can_run(architecture):
        try:
            return _core.check_gpu_code(handle_of(library), architecture) is None
        except RuntimeError:
            return False

    return list(filter(can_run, SUPPORTED))


def test_a_build_that_sees_no_gpu_runs_on_all(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    monkeypatch.setattr(gpus, "architectures", list)
    library = et.build(write(tmp_path / "anywhere.op", NORM), cuda=True)
    assert runs_on(library) == SUPPORTED
    assert "anywhere holds sm_75, sm_80, sm_90, compute_90\n" in ext_tensor("info", library.path)


def test_a_library_says_what_it_holds_and_how_to_rebuild(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAARCHS", "86-real;110-virtual")
    source = write_pointwise(tmp_path / "narrow.c", "EXT_POINTWISE(twice, (x), 2 * x)")
    library = et.build(source, cuda=True)
    assert runs_on(library) == [86, 87, 89, 110, 120, 121]
    words = "narrow holds GPU code for sm_86, compute_110", "this GPU is sm_75", "CUDAARCHS=75"
    with refused(RuntimeError, *words):
        _core.check_gpu_code(handle_of(library), 75)
    assert _core.gpu_code(handle_of(et.build(source, cuda=False))) == ""


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["formula", "pointwise"])
def test_a_call_on_a_gpu_with_no_code_says_so(kind, tmp_path, monkeypatch):
    own = _core.describe_gpu(0)[1]
    other = 75 if own != 75 else 90
    monkeypatch.setenv("CUDAARCHS", f"{other}-real")
    if kind == "formula":
        library = et.build(write(tmp_path / "elsewhere.op", NORM))
    else:
        library = et.build(write_pointwise(tmp_path / "elsewhere.c", "EXT_POINTWISE(norm, (x), x)"))
    words = f"elsewhere holds GPU code for sm_{other}", f"GPU is sm_{own}", f"CUDAARCHS={own}"
    for width in 4, 5, 300_000:
        with refused(RuntimeError, "norm: ", *words):
            library.norm(torch.ones(2, width, device="cuda"))
    said = ext_tensor("info", library.path)
    assert all(each in said for each in words)
    assert et.ops.elementwise_add(torch.ones(1, device="cuda"), 1).item() == 2
