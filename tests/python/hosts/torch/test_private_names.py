"""Only one of our files uses PyTorch's private names, and ops still work on a release that lacks
them."""

import ast
import re
from pathlib import Path

import ext_tensor as et
import pytest
from support.processes import run_interpreter

HERE = Path(__file__).parent
PACKAGE = Path(et.__file__).parent
DOCUMENTED = {"torch._check"}

# Each patch makes PyTorch look like another release, for just as long as ext_tensor is imported.
RELEASES = {
    "untested": "patch.setattr(torch, '__version__', Version('3.0.0'))",
    "renamed": """
patch.delattr(torch._C, "_increment_version")
patch.delattr(torch._C, "_dispatch_keys")
patch.delattr(torch._functorch.utils, "enable_single_level_autograd_function")
patch.delattr(torch._C._dynamo.guards, "_empty_strided_cpu")
""",
    "a vendor's": "patch.setattr(torch, '__version__', Version('2.10.0a0+nv25.12'))",
}
# Tests that hold only with the private names: of bypassing the dispatcher, or of our own messages.
PRIVATE_ONLY = "skips_the_dispatcher or tangent_is_refused or functionalize_sees"
RUN_TESTS = """
import sys, pytest, torch, torch._dynamo
Version = type(torch.__version__)
with pytest.MonkeyPatch.context() as patch:
    exec(sys.argv[1])
    import ext_tensor.torch, ext_tensor._torch_private as private
    ext_tensor.ops.elementwise_add(torch.ones(1), 1)
print("private nodes:", private.node_kind.suits_transforms)
options = ["-q", "-p", "no:cacheprovider", "-m", "not slow", "--tb=short", "--show-capture=no"]
sys.exit(pytest.main([*options, *sys.argv[2:]]))
"""


def private_names_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_file_names_a_private_part_of_pytorch():
    users = {
        path.name
        for path in PACKAGE.rglob("*.py")
        for name in private_names_in(path)
        if re.match(r"(torch|nn|Tensor|forward_ad)(\.\w+)*\._[A-Za-z]", name)
        and name not in DOCUMENTED
    }
    assert users == {"_torch_private.py"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "files"),
    [
        ("untested", "declared_gradients kept_values rewriting"),
        ("untested", "autograd transforms"),
        ("untested", "saved_libraries streams"),
        ("renamed", "kept_values transforms"),
        ("a vendor's", "kept_values"),
    ],
)
def test_ops_work_on_another_release(release, files):
    paths = [HERE / f"test_{name}.py" for name in files.split()]
    done = run_interpreter(
        ["-c", RUN_TESTS, RELEASES[release], "-k", f"not ({PRIVATE_ONLY})", *paths]
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    is_tested = release == "a vendor's"
    assert f"private nodes: {is_tested}" in done.stdout
