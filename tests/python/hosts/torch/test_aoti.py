"""AOTInductor's packages, run by a C++ program. One is slow to compile, so it holds many ops."""

import shutil
import subprocess
from pathlib import Path

import ext_tensor as et
import ext_tensor.torch
import pytest
import torch
from ext_tensor import ops
from support import torch_exports
from support.asserts import refused
from support.builds import write
from support.paths import LIBRARIES, ROOT
from support.tensors import offsets_of
from support.torch_calls import model
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.slow, pytest.mark.huge]

EXAMPLE = ROOT / "examples" / "aoti"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Built as docs/serving.md says."""
    folder = tmp_path_factory.mktemp("aoti")
    roots = [f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"]
    roots += [f"-Dext_tensor_DIR={et.get_cmake_dir()}"]
    for command in ["-S", EXAMPLE, "-B", folder, *roots], ["--build", folder]:
        done = subprocess.run([shutil.which("cmake"), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "run_package"


class Model(torch_exports.Model):
    """Gives its results as one flat tuple, as a package does."""

    def forward(self, *inputs):
        return tuple(each for each in tree_leaves(self.function(*inputs)) if each is not None)


def package(function, inputs, dynamic, folder):
    """The first dim may vary in the inputs that `dynamic` counts."""
    shapes = [{0: torch.export.Dim.DYNAMIC} if i < dynamic else None for i in range(len(inputs))]
    exported = torch.export.export(Model(function), inputs, dynamic_shapes=(tuple(shapes),))
    return torch._inductor.aoti_compile_and_package(
        exported,
        package_path=str(folder / "model.pt2"),
        inductor_configs={"aot_inductor.precompile_headers": False},
    )


def run(program, path, inputs, libraries):
    given, taken = Path(path).with_name("inputs.pt"), Path(path).with_name("outputs.pt")
    torch.save(inputs, given)
    command = [program, path, given, taken, *(library.path for library in libraries)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return torch.load(taken, weights_only=False)


def test_the_program_has_no_python(program):
    assert "python" not in subprocess.check_output(["ldd", program], text=True).replace(
        str(Path(torch.__file__).parents[2]), ""
    )


def test_a_package_gives_the_eager_results(program, device, shipped, probes, tmp_path):
    layers = et.build(LIBRARIES / "layers.op", cuda=et.gpu_count() > 0)
    weights = [torch.randn(shape, device=device) for shape in [(7, 6), 6, 6, 6]]
    bound = et.bind(ops.elementwise_mul, y=weights[1])

    def every_kind(ids, offsets, x):
        normed, total = layers.add_norm(x, bound(x), weights[1], eps=0.5)
        written = total.clone()
        layers.descend(written[1:], normed[1:], 0.25)
        kept, _ = shipped.positives(x.flatten(), out=(None, False))
        on_cpu = x[0].cpu()
        return [
            model(ids, offsets, *weights),
            [normed, written, layers.log_loss(x, ids[:1].int().expand(x.shape[0]) % 6)],
            [layers.gated(x.T, 2), ops.elementwise_add(ids, 1 << 40), ops.cast(x, "float16")],
            ops.elementwise_add(x, torch.tensor(1.5)),
            ops.prelu_grad(x, weights[1], x, "channel", out=(None, False)),
            [kept, shipped.chunk(x[0], 3, out=[None, False, None]), shipped.split(x[0], [4, 2])],
            probes.windows(on_cpu.view(2, 3), [1, 2]),
            torch.ops.probes.echo(
                False, 5, 0.5, "a,b", torch.int8, "sum", [1.5, 2], [], ["up"], [True]
            ),
            probes.presence(None, [on_cpu] * 2, on_cpu.clone()),
            probes.presence(written=on_cpu.clone()),
            probes.late_required(None, on_cpu, 2.5, count=x.shape[0]),
        ]

    def inputs(*lengths):
        ids = torch.randint(7, (sum(lengths),), device=device)
        return ids, offsets_of(lengths, device=device), torch.randn(len(ids) + 1, 6, device=device)

    libraries = [layers, shipped, probes]
    path = package(every_kind, inputs(3, 0, 4), 3, tmp_path)
    for batch in inputs(3, 0, 4), inputs(9, 1, 1, 5):
        want = Model(every_kind)(*batch)
        torch.testing.assert_close(run(program, path, batch, libraries), want, rtol=0, atol=0)

    in_python = torch._inductor.aoti_load_package(path)(*batch)
    torch.testing.assert_close(tuple(in_python), want, rtol=0, atol=0)

    ids, offsets, x = inputs(2, 2)
    with refused(RuntimeError, "emb_layernorm", "ids[0]", "99"):
        run(program, path, (ids.fill_(99), offsets, x), libraries)
    with refused(RuntimeError, "Could not find schema for", "layers::"):
        run(program, path, inputs(2, 2), libraries[1:])


def test_an_empty_list_that_would_become_its_default_is_refused(tmp_path):
    declaration = """#include <ext_tensor.h>
        static ext_status nothing(ext_call *call) { return EXT_OK; }
        EXT_OP(pad) = {.inputs = "x: float32[N]", .attrs = "pads: list(K) int = [1]",
                       .outputs = "y: float32[N]", .cpu = nothing};"""
    lib = et.build(write(tmp_path / "padding.c", declaration), cuda=False)
    with refused(RuntimeError, "pad: pads is empty", "declare it with no default"):
        package(lambda x: lib.pad(x, []), (torch.ones(2),), 0, tmp_path)


def test_what_it_cannot_compile_is_refused_by_name(probes, tmp_path):
    with refused(RuntimeError, "presence: AOTInductor needs an input to write, so pass written"):
        package(probes.presence, (torch.ones(2),), 0, tmp_path)
    with refused(
        RuntimeError, "total_grad: AOTInductor needs a tensor for bias_grad, so pass bias"
    ):
        package(lambda x: probes.total_grad([x], x[0]), (torch.ones(2),), 0, tmp_path)
