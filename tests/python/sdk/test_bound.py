"""Bound ops: binding, calling, and asking about them."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ext_tensor as et
import numpy as np
import pytest
import sympy
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.layouts import LAYOUTS
from support.streams import stall
from support.tensors import PLACES, LaidOut, offsets_of, randn, to


def embedding(device="cpu", dtype="float32"):
    tables = [randn((50, 24), dtype), randn((9, 24), dtype)]
    weights = to(device, tables, randn(24, dtype), randn(24, dtype))
    return dict(zip(("tables", "scale", "bias"), weights, strict=True))


def some_ids(device="cpu"):
    return to(device, torch.randint(50, (3, 7)), torch.randint(9, (1, 7)))


def address_of(tensor):
    return torch.from_dlpack(tensor).data_ptr()


def test_it_gives_what_the_op_gives_after_its_arguments_have_changed(device):
    weights, ids = embedding(device, "bfloat16"), some_ids(device)
    want = ops.emb_layernorm(ids, **weights, eps=0.5)
    layer = et.bind(ops.emb_layernorm, **weights, eps=0.5)
    for tensor in [*weights["tables"], weights["scale"]]:
        tensor.zero_()
    weights["tables"].clear()
    assert (layer.inputs, layer.place) == (("ids",), PLACES[device])
    assert_same(layer(ids), want)
    assert_same(layer(ids=ids), want)


@pytest.mark.parametrize(("table_count", "names"), [(2, {}), (1, {"table_of": [0, 0]})])
def test_bound_tables_leave_the_slots_and_their_weights_free(device, table_count, names):
    tables = [randn((9, 3)).to(device) for _ in range(table_count)]
    fixed = {"tables": tables, "pool_types": ["mean", "max"], **names}
    ids, offsets, weights = to(device, torch.randint(9, (5,)), offsets_of([2, 0, 3]), randn(5))
    slots, bound = ([ids] * 2, [offsets] * 2), et.bind(ops.embedding_pool, **fixed)
    for layer in bound, et.Bound.from_bytes(bound.to_bytes(), device):
        assert layer.inputs == ("ids", "offsets", "weights")
        assert_same(layer(*slots), ops.embedding_pool(*slots, **fixed))
        want = ops.embedding_pool(*slots, weights=[weights] * 2, **fixed)
        assert_same(layer(*slots, [weights] * 2), want)
        assert layer.infer([("int64", (5,))] * 2, [("int32", (4,))] * 2) == ("float32", (3, 6))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weight_may_have_any_layout(device, layout):
    x, y = randn((4, 6)).to(device), randn((4, 6))
    layer = et.bind(ops.elementwise_mul, y=LaidOut(y, layout, device))
    assert_same(layer(x), x.cpu() * y)


def test_the_result_is_of_the_inputs_kind_though_a_weight_comes_first(share_on_cpu):
    y = share_on_cpu(torch.tensor([1.0, 2.0]))
    result = et.bind(ops.elementwise_sub, x=np.float32([10, 20]))(y)
    assert type(result) is type(y)
    assert_same(result, torch.tensor([9.0, 18.0]))


@pytest.mark.parametrize("y", [3, 0.5, np.float32(0.25), torch.tensor(0.5)])
def test_a_bound_scalar_follows_the_inputs_dtype_and_place(device, y):
    x = randn(5, "float16").to(device)
    layer = et.bind(ops.elementwise_mul, y=y).to(device)
    assert_same(layer(x), ops.elementwise_mul(x, y))


@pytest.mark.parametrize("x", [2.0, torch.tensor(2.0), np.array(2, np.float32)])
@pytest.mark.parametrize("bound", ["x", "y"])
def test_a_scalar_input_goes_to_the_weights(device, x, bound):
    layer = et.bind(ops.elementwise_mul, **{bound: torch.ones(3, device=device)})
    for result in (layer(x), ops.elementwise_mul(x, layer.arguments[bound])):
        assert_same(result, torch.full((3,), 2.0))
        assert torch.from_dlpack(result).device.type == device


def test_int8_scales_are_bound_with_the_weight(device):
    x, y = to(device, *torch.randint(-128, 128, (2, 33), dtype=torch.int8))
    fixed = {"y": y, "fn": "Mul", "x_scale": 0.03, "y_scale": 0.02, "out_scale": 0.05}
    layer = et.bind(ops.quantized_elementwise, **fixed)
    assert_same(layer(x), ops.quantized_elementwise(x, **fixed))


def test_out_and_in_place_inputs_are_written(device, shipped):
    x, out = torch.ones(2, 4, device=device), torch.empty(2, 4, device=device)
    assert et.bind(ops.elementwise_add, y=1)(x, out=out) is out
    et.bind(shipped.add_rms_norm, weight=np.full(4, 5, np.float32), eps=0)(x, out)
    assert_same(out, torch.full((2, 4), 3.0))
    assert_same(x, torch.full((2, 4), 5.0))


def test_an_optional_input_that_is_not_bound_stays_free(probes):
    layer = et.bind(probes.late_required, count=2, bias=None)
    assert layer.inputs == ("bias", "x")
    assert layer(x=torch.zeros(3)).shape == (3, 2)


def test_an_op_with_every_input_bound_takes_none():
    assert_same(et.bind(ops.cast, x=np.int32([3]), dtype=np.float64)(), np.float64([3]))


def test_a_parameter_is_bound_as_its_values_and_the_input_keeps_its_gradient(device):
    alpha = torch.nn.Parameter(torch.tensor([0.25], device=device))
    layer = et.bind(ops.prelu, alpha=alpha)
    x = torch.tensor([-1.0, 1.0], device=device, requires_grad=True)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert x.grad.tolist() == [0.25, 1]
    assert alpha.grad is None


def test_compiled_code_uses_the_weights_of_the_op_that_it_is_given(device, fresh_compiler):
    import ext_tensor.torch  # noqa: F401

    compiled = torch.compile(lambda f, x: f(x) + 1, fullgraph=True, backend="aot_eager")
    x = -torch.ones(1, 2, device=device)
    layers = [et.bind(ops.prelu, alpha=np.float32([a, 1]), mode="channel") for a in (2, 3, 4)]
    layers[2](x)
    assert [compiled(layer, x).tolist() for layer in layers] == [[[-a, 0]] for a in (1, 2, 3)]


def test_an_exported_program_holds_the_weights():
    import ext_tensor.torch  # noqa: F401

    class Model(torch.nn.Module):
        layer = et.bind(ops.elementwise_mul, y=np.float32([2, 3]))

        def forward(self, x):
            return self.layer(x)

    program = torch.export.export(Model(), (torch.zeros(2),))
    assert program.module()(torch.ones(2)).tolist() == Model()(torch.ones(2)).tolist() == [2, 3]


def test_copies_share_the_weights_which_nobody_can_write(device):
    layer = et.bind(ops.prelu, alpha=torch.ones(1, device=device))
    alpha = layer.arguments["alpha"]
    for clone in copy.copy(layer), copy.deepcopy(layer), layer.to(device):
        assert address_of(clone.arguments["alpha"]) == address_of(alpha)
    with refused(BufferError, "read-only"):
        alpha.copy_from(np.float32([0]))
    with refused(BufferError, "read-only"):
        ops.elementwise_add(alpha, alpha, out=alpha)


def test_it_goes_without_the_collector():
    layer = et.bind(ops.prelu, alpha=torch.ones(1))
    layer(torch.ones(1))
    alive = weakref.ref(layer)
    gc.disable()
    try:
        del layer
        assert alive() is None
    finally:
        gc.enable()


def test_threads_share_one_op_each_on_its_own_stream(device):
    weights = embedding()
    layer = et.bind(ops.emb_layernorm, **weights)
    jobs = [some_ids(device) for _ in range(8)]
    placed = to(device, *weights.values())
    wants = [ops.emb_layernorm(ids, *placed).cpu() for ids in jobs]

    def work(ids):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [layer(ids) for _ in range(50)][-1].cpu()

    with ThreadPoolExecutor(len(jobs)) as pool:
        for got, want in zip(pool.map(work, jobs), wants, strict=True):
            assert_same(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("bound_on", ["cpu", "cuda"])
def test_a_call_runs_where_its_input_is(bound_on):
    cupy = pytest.importorskip("cupy")
    layer = et.bind(ops.elementwise_sub, x=torch.tensor([5.0, 7.0], device=bound_on))
    ones = torch.ones(2, device="cuda")
    for y in ones, ones.cpu(), cupy.ones(2, "float32"), np.ones(2, "float32"), et.from_dlpack(ones):
        result = layer(y)
        assert (type(result), result.__dlpack_device__()) == (type(y), y.__dlpack_device__())
        assert_same(result, torch.tensor([4.0, 6.0]))
    assert layer.place == PLACES[bound_on]


@pytest.mark.gpu
def test_binding_follows_pytorchs_stream():
    weight = torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        layer = et.bind(ops.elementwise_mul, y=weight.fill_(3))
    assert layer(torch.ones(2, device="cuda")).tolist() == [3, 3]


@pytest.mark.gpu
def test_a_graph_captures_a_first_call_once_the_weights_are_there():
    away = et.bind(ops.elementwise_mul, y=np.float32([2, 3]))
    resident, x = away.to("cuda"), torch.zeros(2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="during a graph capture"):
            away(x)
        y = resident(x)
    x.fill_(10)
    graph.replay()
    assert y.tolist() == [20, 30]


@pytest.mark.parametrize(
    ("op", "arguments", "error", "words"),
    [
        (ops.prelu, {"mode": "sideways"}, ValueError, "prelu: mode is 'sideways'"),
        (ops.prelu, {"alfa": 1}, TypeError, "no argument is named 'alfa'"),
        (ops.prelu, {"alpha": np.int8([1])}, TypeError, "alpha is int8"),
        (ops.prelu, {"alpha": "one"}, TypeError, "prelu: alpha: expected a tensor"),
        (ops.cast, {}, TypeError, "dtype is missing"),
        (ops.emb_layernorm, embedding() | {"bias": randn(5)}, ValueError, "H is 24"),
        (ops.cast_grad, {"x": randn(1), "dtype": "float32"}, ValueError, "only its shape is read"),
        (np.add, {}, TypeError, "bind takes an op"),
    ],
)
def test_a_mistake_is_refused_on_binding(op, arguments, error, words):
    with refused(error, words):
        et.bind(op, **arguments)


def test_an_input_that_is_written_is_not_a_constant(shipped):
    with refused(ValueError, "residual can't be bound", "written in place"):
        et.bind(shipped.add_rms_norm, residual=torch.ones(2))


def test_a_dim_that_only_a_free_input_can_settle_is_left_to_the_call(probes):
    layer = et.bind(probes.flattened, x=torch.zeros(6))
    assert layer(torch.zeros(2)).shape == (2, 3)
    with refused(ValueError, "x has shape [6]", "B is 4"):
        layer(torch.zeros(4))


@pytest.mark.parametrize(
    ("inputs", "named", "words"),
    [
        (2, [], "2 arguments were given; this bound op takes x"),
        (1, ["x"], "x is given twice"),
        (1, ["mode"], "'mode' is already bound"),
        (1, ["z"], "'z' is not an input"),
        (0, [], "x is missing"),
    ],
)
def test_a_call_takes_only_the_free_inputs(inputs, named, words):
    x = torch.ones(1)
    with refused(TypeError, "prelu: ", words):
        et.bind(ops.prelu, alpha=x)(*[x] * inputs, **dict.fromkeys(named, x))


def test_it_shows_what_is_free_and_what_is_bound():
    assert repr(et.bind(ops.prelu, alpha=torch.ones(3), mode="CHANNEL")) == (
        "<ext_tensor.Bound ext_tensor.prelu(x, alpha=<ext_tensor.Tensor float32[3] on cpu>, "
        "mode='channel', data_format='NCHW')>"
    )


@pytest.mark.parametrize("y", [randn(1, "float16"), torch.tensor(0.5), 0.5, 300, 1j])
def test_the_dtypes_that_it_names_are_those_that_run(y):
    def runs(dtype):
        try:
            return layer(et.from_dlpack(torch.ones(1)).cast(dtype)) is not None
        except (TypeError, ValueError):
            return False

    layer = et.bind(ops.elementwise_mul, y=y)
    every = et.bind(ops.cast, dtype="bool").dtypes["x"]
    assert len(every) == 19
    assert layer.dtypes == {"x": list(filter(runs, every))} != {"x": []}


def test_inference_takes_numbers_names_and_symbols(device):
    layer = et.bind(ops.emb_layernorm, **embedding(device, "float16"))
    assert layer.dtypes == {"ids": ["int32", "int64"]}
    assert layer.infer(some_ids()) == ("float16", (3, 7, 24))
    for batch, length in ("batch", "length"), sympy.symbols("batch length"):
        ids = [("int64", (batch, length)), (torch.int32, (1, length))]
        assert layer.infer(ids=ids) == ("float16", (batch, length, 24))


def test_inference_gives_expressions(probes):
    pool, n = et.bind(ops.sequence_pool), sympy.Symbol("n")
    assert pool.infer(("float32", ("rows", 8)), ("int32", ("n",))) == ("float32", ("n - 1", 8))
    assert pool.infer(("float32", (9, 8)), ("int32", (n + 1,))) == ("float32", (n, 8))
    assert pool.infer(randn((9, 8)), offsets_of([4, 5])) == ("float32", (2, 8))
    _, (height, _, _) = et.bind(probes.windows, stride=2).infer(("float32", ("h", 9)))
    assert eval(height, {"h": 12}) == probes.windows(torch.zeros(12, 9), stride=2).shape[0]


def test_inference_is_arranged_as_the_results_are(shipped):
    x = ("float32", (6,))
    assert et.bind(shipped.chunk, count=2).infer(x) == [("float32", (3,))] * 2
    assert et.bind(shipped.positives).infer(x) == (("int64", (None,)), ("float32", (None,)))
    assert et.bind(shipped.add_rms_norm).infer(x, x) is None


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (("int8", ("n", 3)), TypeError, "x is int8"),
        (("float32", ("n", 4)), ValueError, "[n, 4]"),
        (("float32", ("n", -3)), ValueError, "negative"),
        (("float32", (1,) * 33), ValueError, "rank is 33"),
        (("float32", (None, 3)), TypeError, "give an int or a name"),
        (("float32", (-1, 3)), ValueError, "negative"),
        ((2, 3), TypeError, "must be a pair (dtype, shape)"),
        (None, TypeError, "x is missing"),
    ],
)
def test_inference_refuses_what_a_call_would(x, error, words):
    with refused(error, words):
        et.bind(ops.prelu, alpha=torch.ones(3), mode="channel").infer(x)


def test_a_rule_that_reads_a_number_refuses_a_name(trainable):
    assert et.bind(trainable.squared, how="named").infer(("float64", ("n",)))[1] == ("n * n",)
    with refused(ValueError, "needs a number for the dim n"):
        et.bind(trainable.squared, how="dim").infer(("float64", ("n",)))


def test_an_export_of_the_weights_is_read_only():
    weights = et.bind(ops.prelu, alpha=np.ones(1)).arguments["alpha"]
    assert not np.from_dlpack(weights).flags.writeable
