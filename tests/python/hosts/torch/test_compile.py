"""Ops under torch.compile and torch.export, and on tensors that have only a shape."""

import ext_tensor as et
import ext_tensor.torch
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from support.catalogue import SMALL_CALLS, TRAINABLE_CALLS
from support.processes import run_python
from support.torch_calls import TorchInputs, model, small_call, value_and_gradients
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import opcheck
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]
leaf = TorchInputs("cpu").leaf


def traced(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def no_recompile():
    return torch.compiler.set_stance("fail_on_recompile")


@pytest.mark.parametrize("case", SMALL_CALLS)
def test_opcheck_passes_for_an_op_and_its_gradients(case, device):
    call, (op, arguments) = SMALL_CALLS[case], small_call(case, device)
    opcheck(getattr(torch.ops.ext_tensor, call.entry.name), tuple(arguments))

    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    result = op(*arguments)
    for name in call.entry.gradient_ops():
        keywords = call.gradient_keywords(name, arguments, result, torch.randn_like(result))
        opcheck(getattr(torch.ops.ext_tensor, name).default, (), keywords)


def test_the_small_calls_cover_every_op():
    entries = [call.entry for call in SMALL_CALLS.values()]
    covered = {name for entry in entries for name in [entry.name, *entry.gradient_ops()]}
    assert covered == set(ops.__all__)


def test_opcheck_passes_for_every_form_of_declaration(shipped, trainable, device):
    def randn(*shape):
        return torch.randn(shape, device=device)

    theirs = torch.ops.shipped
    opcheck(
        torch.ops.ext_tensor.elementwise_sub, (None, randn(3).requires_grad_()), {"x__number": 2}
    )
    positions = torch.tensor([3, 1], device=device)
    opcheck(theirs.kv_write, (randn(2, 4), randn(2, 4), randn(5, 4), randn(5, 4), positions))
    opcheck(theirs.add_rms_norm, (randn(2, 4), randn(2, 4)))
    opcheck(theirs.sgd_step, ([randn(2), randn(3)], [randn(2), randn(3)], 0.1))
    opcheck(theirs.silu_and_mul, (randn(3, 4),))
    opcheck(theirs.chunk, (randn(6), 3), {"pieces__wanted": [True, False, True]})
    opcheck(theirs.split, (randn(6), [2, 4]))
    opcheck(theirs.positives, (randn(9),))
    opcheck(theirs.positives, (randn(9),), {"values__wanted": False})
    opcheck(torch.ops.trainable.grow, (leaf(3), leaf(3).detach()))
    opcheck(torch.ops.trainable.two_parts, (leaf(6),))


def test_one_inductor_graph_trains_at_every_size(device):
    compiled, make = traced(model, "inductor"), TorchInputs(device)
    value_and_gradients(compiled, make.for_model(3, 0, 8, 2))
    for lengths in [(9, 2, 4, 1, 3), (1, 1), (0, 300, 7)]:
        arguments = make.for_model(*lengths)
        with no_recompile():
            got = value_and_gradients(compiled, arguments)
        assert_close(got, value_and_gradients(model, arguments))


def test_inductor_skips_the_gradients_of_frozen_weights(device):
    ids, offsets, table, scale, bias, alpha = TorchInputs(device).for_model(3, 0, 8, 2)
    arguments = ids, offsets, table.detach(), scale.detach(), bias, alpha.detach()
    got = value_and_gradients(traced(model, "inductor"), arguments)
    assert_close(got, value_and_gradients(model, arguments))


def test_an_op_itself_may_be_compiled(device):
    make, compiled = TorchInputs(device), traced(ops.prelu, "inductor")
    compiled(make.leaf(2, 3, 4), make.leaf(3), mode="channel")
    x, alpha = make.leaf(5, 6, 7), make.leaf(6)
    with no_recompile():
        assert_close(compiled(x, alpha, mode="channel"), torch.prelu(x, alpha))


def test_a_dtype_may_be_named_in_any_way():
    for dtype in torch.float16, "Float16":
        assert traced(lambda x, dtype=dtype: ops.cast(x, dtype))(leaf(2)).dtype == torch.float16


def test_inductor_gets_the_strides_that_it_was_promised(device):
    def layouts(x, alpha, matrix):
        y = ops.prelu(x * 2, alpha, "channel") + 1
        crossed = ops.elementwise_add(matrix[:, ::2], matrix[::2].t())
        return y, ops.cast(y.permute(2, 0, 3, 1), "float32") * 2, crossed + 1

    make, compiled = TorchInputs(device), traced(layouts, "inductor")
    for n in 4, 8:
        arguments = make.channels_last(2, 3, n + 1, 7), make.leaf(3), make.leaf(n, n)
        got, want = (each(*arguments) for each in (compiled, layouts))
        assert_close(got, want)
        assert_close(
            *(
                value_and_gradients(lambda *a, f=f: f(*a)[1].sum() + f(*a)[2].sum(), arguments)
                for f in (compiled, layouts)
            )
        )


def test_the_graph_holds_the_registered_op():
    graphs = []
    traced(lambda x: ops.prelu(x, alpha=x[0, :1]), lambda g, _: graphs.append(g) or g)(leaf(2, 3))
    assert torch.ops.ext_tensor.prelu.default in [node.target for node in graphs[0].graph.nodes]


def test_a_number_may_be_a_size(device):
    def mean(x):
        return ops.elementwise_div(x, x.shape[0]), ops.elementwise_sub(x.shape[0] / 8, x)

    three, four = torch.ones(3, device=device), torch.ones(4, device=device)
    compiled = traced(mean, "inductor")
    compiled(three)
    for function in compiled, make_fx(mean, tracing_mode="symbolic")(three):
        with no_recompile():
            assert [each.tolist() for each in function(four)] == [[0.25] * 4, [-0.5] * 4]


def test_declared_arithmetic_and_shape_rules_hold_for_every_size(shipped, probes, trainable):
    def shapes(x, corners):
        crop = shipped.roi_crop(x[None], corners, pooled_h=x.shape[0] - 2)
        return (
            shipped.silu_and_mul(torch.cat([x, x], 1)).shape,
            probes.windows(x, stride=2).shape,
            trainable.squared(x[0].double(), "named").shape,
            crop.shape,
        )

    compiled, corners = traced(shapes), torch.zeros(3, 2, dtype=torch.int64)
    compiled(torch.ones(9, 12), corners)
    with no_recompile():
        assert compiled(torch.ones(20, 7), corners) == shapes(torch.ones(20, 7), corners)


@pytest.mark.parametrize("how", ["dim", "shape", "size"])
def test_a_shape_rule_that_reads_a_number_is_compiled_for_each(trainable, how):
    compiled = traced(lambda x: trainable.squared(x, how).shape[0])
    assert [compiled(torch.ones(n).double()) for n in (3, 5)] == [9, 25]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_writes_in_place_are_kept_and_ordered(shipped, backend, device):
    def step(keys, cache, positions, residual):
        before = cache.sum()
        shipped.kv_write(keys, keys * 2, cache[0], cache[1], positions)
        shipped.add_rms_norm(keys, residual)
        ops.elementwise_add(residual, cache.sum(), out=residual)
        return before, keys + 1

    compiled, positions = traced(step, backend), torch.tensor([4, 0, 2], device=device)
    for length in 5, 9:
        ours = [torch.randn(s, device=device) for s in [(3, 8), (2, length, 8), (3, 8)]]
        theirs = [each.clone() for each in ours]
        assert_close(
            compiled(*ours[:2], positions, ours[2]), step(*theirs[:2], positions, theirs[2])
        )
        assert_close(ours, theirs)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_size_may_depend_on_the_data(trainable, backend):
    def function(x, alpha):
        kept = trainable.above(x)
        return ops.prelu(ops.elementwise_mul(kept - 1, kept), alpha)

    compiled, alpha = traced(function, backend), leaf(1)
    value_and_gradients(compiled, (leaf(8), alpha))
    for x in leaf(30), leaf(5, low=-2), torch.tensor([1.5, -1]).double().requires_grad_():
        with no_recompile():
            got = value_and_gradients(compiled, (x, alpha))
        assert_close(got, value_and_gradients(function, (x, alpha)))


def test_skipped_outputs_and_lists_compile(shipped, device):
    def function(x):
        first, nothing, last = shipped.chunk(x, 3, out=[None, False, None])
        kept, values = shipped.positives(first - last, out=(None, False))
        return kept + 1, nothing, values

    x = torch.randn(30, device=device)
    assert_close(traced(function, "inductor")(x), function(x))


def test_a_bad_call_is_refused_while_tracing_with_its_sizes():
    with pytest.raises(Exception, match=r"x has shape \[5, 3\] and y has shape \[4\]"):
        traced(lambda x, y: ops.elementwise_add(x, y))(leaf(5, 3), leaf(4))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_numpy_arrays_in_compiled_code_still_give_numpy_arrays():
    got = torch.compile(lambda x: ops.elementwise_add(x, x), backend="eager")(np.ones(3))
    np.testing.assert_array_equal(got, np.full(3, 2.0), strict=True)


class Model(torch.nn.Module):
    def __init__(self, trainable, weights):
        super().__init__()
        self.library, self.weights = trainable, torch.nn.ParameterList(weights)

    def forward(self, ids, offsets):
        pooled = model(ids, offsets, *self.weights.parameters())
        flat = pooled.flatten().cpu()
        _, twice = self.library.grow(flat, flat.detach(), out=(False, None))
        _, second = self.library.two_parts(flat, out=[False, None])
        return pooled, self.library.above(twice), second


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_at_another_size_in_a_new_process(
    trainable, strict, device, tmp_path
):
    make = TorchInputs(device)
    ids, offsets, *weights = make.for_model(3, 0, 8)
    module, dims = Model(trainable, weights), torch.export.dims("tokens", "entries", min=3)
    program = torch.export.export(
        module, (ids, offsets), dynamic_shapes=[{0: d} for d in dims], strict=strict
    )
    torch.export.save(program.run_decompositions() if strict else program, tmp_path / "model.pt2")
    later = make.for_model(2, 9, 1, 4, 4)[:2]
    torch.save((later, module(*later)), tmp_path / "case.pt")
    run_python(
        "import os, torch, ext_tensor.torch\n"
        "ext_tensor.load(os.environ['LIBRARY'])\n"
        "os.chdir(os.environ['FOLDER'])\n"
        "inputs, want = torch.load('case.pt')\n"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(*inputs), want)",
        LIBRARY=trainable.path,
        FOLDER=str(tmp_path),
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_tracer_of_real_tensors_sees_the_call(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")

    def function(x, y):
        return ops.elementwise_mul(x, y)

    ones = torch.ones(2), torch.ones(2)
    graph = torch.jit.trace(function, ones) if tracer == "jit" else make_fx(function)(*ones)
    assert graph(torch.full((2,), 3.0), torch.full((2,), 2.0)).tolist() == [6, 6]


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_meta_tensors_get_the_layouts_of_real_ones(case):
    def layouts(device):
        op, arguments = small_call(case, device)
        y, gradients = value_and_gradients(op, arguments)
        return [(each.shape, each.stride(), each.dtype) for each in (y, *gradients)]

    assert layouts("meta") == layouts("cpu")


def test_meta_tensors_are_checked(shipped):
    x = torch.ones(2, 3, device="meta")
    assert ops.elementwise_add(x, torch.tensor(1.0)).is_meta
    with refused(ValueError, "prelu: alpha has shape [2, 3], but its size must be 3"):
        ops.prelu(x, x, "channel")
    with refused(ValueError, "elementwise_add: y is on meta, but the call is on cpu"):
        ops.elementwise_add(torch.ones(3), x)
    with refused(ValueError, "elementwise_add: y is on cpu"):
        ops.elementwise_add(x, torch.ones(3))
    with refused(RuntimeError, "positives", "depends on the data"):
        shipped.positives(x[0])


def test_fake_gpu_tensors_need_no_gpu():
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda:0")
        assert ops.elementwise_mul(x, x).device == x.device
        with refused(ValueError, "y is on cpu, but x is on cuda:0"):
            ops.elementwise_mul(x, torch.empty(3))
        with refused(BufferError):
            et.from_dlpack(torch.empty(3))
