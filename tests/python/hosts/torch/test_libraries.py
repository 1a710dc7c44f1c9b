"""Registering libraries with PyTorch: in any order, and again after a rebuild."""

import ext_tensor as et
import ext_tensor.torch
import pytest
import torch
from support.asserts import refused
from support.builds import build_square
from support.processes import run_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


def two():
    return torch.tensor([2.0], dtype=torch.float64, requires_grad=True)


def value_and_slope(function):
    y = function(x := two())
    return y.item(), torch.autograd.grad(y, x)[0].item()


@pytest.mark.parametrize(
    "start",
    [
        "import ext_tensor.torch, ext_tensor as et, torch; lib = et.load(path)",
        "import torch, ext_tensor as et; lib = et.load(path); import ext_tensor.torch",
    ],
    ids=["import_first", "load_first"],
)
def test_a_library_is_registered_whichever_comes_first(start):
    code = f"""
import os
path = os.environ["LIBRARY"]
{start}
x = torch.tensor([2.0], dtype=torch.float64)
compiled = torch.compile(lambda x: lib.square(x), fullgraph=True, backend="aot_eager")
print(compiled(x).item(), torch.ops.ordered.square(x).item())
"""
    assert run_python(code, LIBRARY=build_square("ordered", 3).path) == "12.0 12.0"


def test_a_gradient_needs_no_import_even_in_compiled_code():
    code = """
import torch, ext_tensor as et
x = torch.tensor([3.0], requires_grad=True)
torch.compile(lambda x: et.ops.elementwise_mul(x + 1, x), backend="eager")(x).backward()
print(x.grad.item())
"""
    assert run_python(code) == "7.0"


@pytest.mark.parametrize("flags", [[], ["-DBY_RESULT"], ['-DATTRS="unused: int = 0"']])
def test_a_rebuild_takes_the_name_and_old_handles_keep_the_old_code(flags):
    old = build_square("replaced", 1)
    compiled = torch.compile(lambda x: old.square(x), fullgraph=True, backend="aot_eager")
    assert value_and_slope(compiled) == (4, 4)
    pending = old.square(x := two())

    new = build_square("replaced", 5, *flags)
    assert value_and_slope(new.square) == value_and_slope(torch.ops.replaced.square) == (20, 20)
    assert value_and_slope(old.square) == value_and_slope(compiled) == (4, 4)
    assert torch.autograd.grad(pending, x)[0].item() == 4

    assert et.load(old.path) is old
    assert value_and_slope(torch.ops.replaced.square) == (4, 4)
    assert value_and_slope(new.square) == (20, 20)


def test_rebuilding_an_op_that_was_never_traced_leaves_compiled_code_alone():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(two())
    build_square("aside", 1), build_square("aside", 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(two()).item() == 3


def test_an_overload_that_is_held_follows_a_rebuild_or_says_why_not():
    build_square("held", 1)
    overload = torch.ops.held.square.default
    build_square("held", 2)
    assert value_and_slope(overload) == (8, 8)
    build_square("held", 3, '-DATTRS="unused: int = 0"')
    with refused(RuntimeError, "held::square was declared anew"):
        overload(two())


def test_a_rebuilt_op_never_meets_the_disk_cache_of_the_old_one(tmp_path):
    code = """
import concurrent.futures, os, torch, ext_tensor.torch
from torch._dynamo.utils import counters
ext_tensor.load(os.environ["LIBRARY"])
torch.compiler.config.cache_key_tag = "the user's own"
def train():
    x = torch.tensor([3.0], dtype=torch.float64, requires_grad=True)
    torch.compile(lambda x: torch.ops.cached.square(x), fullgraph=True)(x).backward()
    print(x.grad.item(), counters["aot_autograd"]["autograd_cache_hit"])
concurrent.futures.ThreadPoolExecutor().submit(train).result()
"""
    first, second = build_square("cached", 1).path, build_square("cached", 1, "-DBY_RESULT").path
    printed = [
        run_python(code, LIBRARY=path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        for path in (first, second, second)
    ]
    assert printed == ["6.0 0", "6.0 0", "6.0 1"]


@pytest.mark.parametrize("name", ["aten", "load_library"])
def test_a_name_that_pytorch_uses_is_left_to_it(name):
    with pytest.warns(UserWarning, match=f"torch.ops.{name} is taken"):
        library = build_square(name, 3)
    assert value_and_slope(library.square) == (12, 12)
    assert torch.square(torch.tensor(3)) == 9
