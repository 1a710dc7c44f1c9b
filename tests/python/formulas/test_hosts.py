"""What a formula gives is an ordinary op, in every host."""

import io
import pickle

import ext_tensor as et
import ext_tensor.torch
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import command_line
from support.formulas import build_formulas, gradients_of
from support.jax_calls import default_device  # noqa: F401
from support.paths import LIBRARIES
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(scope="module")
def lib():
    return build_formulas((LIBRARIES / "layers.op").read_text())


class Reference:
    @staticmethod
    def add_norm(x, skip, weight, eps=0.25):
        return F.rms_norm(x + skip, weight.shape, weight, eps), x + skip

    @staticmethod
    def log_loss(logits, target):
        return F.cross_entropy(logits, target.long(), ignore_index=-1, reduction="none")

    @staticmethod
    def gated(x, gate, slope=1.0):
        return x * torch.sigmoid(slope * gate)


class Model(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops
        self.eval()

    def forward(self, x, skip, weight, target, slope=1.5):
        y, total = self.ops.add_norm(x, skip, weight)
        return self.ops.log_loss(self.ops.gated(y, weight, slope) + total, target)


def inputs_of(rows, width, device="cpu"):
    x, skip, weight = torch.randn(rows, width), torch.randn(rows, width), torch.randn(width)
    target = torch.arange(rows, dtype=torch.int32) % width - 1
    return [each.to(device) for each in (x, skip, weight, target)]


def value_and_gradients(model, inputs, *attributes):
    def loss(*floats):
        return model(*floats, inputs[3], *attributes)

    leaves = [each.detach().requires_grad_() for each in inputs[:3]]
    value = loss(*leaves)
    return value, *torch.autograd.grad(value.sum(), leaves)


def assert_like_the_reference(model, inputs, *attributes):
    want = value_and_gradients(Model(Reference), inputs, *attributes)
    assert_close(value_and_gradients(model, inputs, *attributes), want)


def test_autograd(lib, device):
    assert_like_the_reference(Model(lib), inputs_of(5, 9, device))


@pytest.mark.slow
def test_one_compiled_graph_serves_every_size_and_every_float(lib, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Model(lib), backend=counter, fullgraph=True, dynamic=True)
    for rows, width, slope in [(5, 9, 0.5), (7, 12, 1.25), (3, 40, -2.5)]:
        assert_like_the_reference(compiled, inputs_of(rows, width, device), slope)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_compiled_step_writes_in_place(lib, device):
    p, g = torch.zeros(3, device=device), torch.ones(3, device=device)
    step = torch.compile(lambda *args: lib.descend(*args), backend="aot_eager", fullgraph=True)
    for rate in (1.0, 0.5, 0.25):
        step(p, g, rate)
    assert p.tolist() == [-1.75] * 3


ANY_ROWS = [{0: torch.export.Dim.DYNAMIC}] * 2 + [None, {0: torch.export.Dim.DYNAMIC}]


@pytest.mark.slow
def test_an_exported_program_is_saved_loaded_and_trained(lib, device):
    file, inputs = io.BytesIO(), tuple(inputs_of(5, 9, device))
    torch.export.save(torch.export.export(Model(lib), inputs, dynamic_shapes=ANY_ROWS), file)
    assert_like_the_reference(torch.export.load(file).module(), inputs_of(8, 9, device))


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_directions_with_new_values_and_a_new_seed(lib):
    inputs, seed = inputs_of(64, 256, "cuda"), torch.tensor(1, device="cuda")

    def step():
        return *value_and_gradients(Model(lib), inputs), lib.dropout(inputs[0], seed, 0.5)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    inputs[0].normal_()
    seed += 1
    graph.replay()
    assert_close(results, step(), rtol=0, atol=0)


def test_vmap_is_one_call(lib, device):
    x, skip, weight, _ = inputs_of(6, 9, device)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        got = torch.vmap(lib.add_norm, (0, 0, None))(x, skip, weight)
    shapes = [event.input_shapes[0] for event in profile.events() if "add_norm" in event.name]
    assert shapes.count([6, 9]) == 1
    assert len(shapes) < 6
    assert_close(got, Reference.add_norm(x, skip, weight))


def test_under_vmap_each_sample_draws_as_it_would_alone(lib, device):
    x, seed = torch.ones(3, 40, device=device), torch.tensor(9, device=device)
    got = torch.vmap(lambda row: lib.dropout(row, seed, 0.5))(x)
    assert torch.equal(got, lib.dropout(x[0], seed, 0.5).expand_as(x))


def test_under_autocast_a_float32_weight_leaves_the_result_narrow(lib, device):
    x, skip, weight, _ = inputs_of(5, 9, device)
    x, skip = x.bfloat16(), skip.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        y, _ = lib.add_norm(x, skip, weight)
        (gradient,) = gradients_of(lambda weight: lib.add_norm(x, skip, weight)[0], weight)
    unweighted = F.rms_norm((x + skip).float(), weight.shape, None, 0.25)
    assert_close(y, (unweighted * weight).bfloat16())
    assert_close(gradient, unweighted.sum(0))


def test_jax_compiles_differentiates_and_maps(lib, device):
    inputs = inputs_of(5, 9)
    x, skip, weight, target = (jnp.asarray(each.numpy()) for each in inputs)

    def loss(*floats):
        losses = jax.vmap(Model(lib).forward, (0, 0, None, 0))(*floats, target)
        return losses.sum(), losses

    gradients, losses = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(x, skip, weight)
    got = [torch.tensor(np.array(each)) for each in (losses, *gradients)]
    assert_close(got, value_and_gradients(Model(Reference), inputs))


def test_numpy_arrays_give_numpy_arrays(lib):
    inputs = inputs_of(5, 9)
    y, total = lib.add_norm(*(each.numpy() for each in inputs[:3]))
    assert_close([torch.from_numpy(y), torch.from_numpy(total)], Reference.add_norm(*inputs[:3]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*The axis name")
def test_onnx_runtime_runs_an_exported_model(lib):
    pytest.importorskip("onnxscript")
    from support.onnx_models import run, session_of

    example, inputs = tuple(inputs_of(5, 9)), inputs_of(8, 9)
    program = torch.onnx.export(Model(lib), example, dynamic_shapes=ANY_ROWS, verbose=False)
    (got,) = run(session_of(program.model_proto.SerializeToString()), *inputs)
    assert_close(torch.as_tensor(got), Model(Reference)(*inputs))


@pytest.mark.parametrize(
    "restored",
    [
        lambda layer: layer,
        lambda layer: et.Bound.from_bytes(layer.to_bytes()),
        lambda layer: pickle.loads(pickle.dumps(layer)),
    ],
    ids=["as bound", "from bytes", "unpickled"],
)
def test_a_bound_op_keeps_its_weight_and_its_attribute(lib, restored, device):
    x, skip, weight, _ = inputs_of(5, 9, device)
    layer = restored(et.bind(lib.add_norm, weight=weight, eps=2.0))
    assert_close(layer(x, skip), Reference.add_norm(x, skip, weight, 2.0))


@pytest.mark.slow
def test_check_finds_nothing(lib):
    printed = command_line.ext_tensor("check", lib.path, "--calls", 15)
    assert all(name in printed for name in lib.__all__)
