"""Models that torch.onnx.export makes give the eager results in ONNX Runtime. Each export takes
seconds, so each model holds many ops."""

import ext_tensor as et
import pytest
import torch
from ext_tensor import ops
from ext_tensor.torch import EmbLayerNorm, PReLU, SequencePool
from support.asserts import refused
from support.catalogue import SMALL_CALLS
from support.onnx_models import assert_equal, run, session_of
from support.paths import EXAMPLES, LIBRARIES
from support.tensors import offsets_of
from support.torch_calls import TorchInputs
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*The axis name")]


class Model(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)
        self.eval()

    def forward(self, inputs):
        return tree_leaves(self.function(*self.layers, *inputs))


def export(model, inputs, dynamic=(), **options):
    """`dynamic` has the number of leading dims of each input that may vary."""
    shapes = [dict.fromkeys(range(count), torch.export.Dim.DYNAMIC) for count in dynamic]
    program = torch.onnx.export(
        model, (inputs,), dynamic_shapes=[shapes] if shapes else None, verbose=False, **options
    )
    return program.model_proto


def assert_runs_alike(proto, model, *batches, device="cpu"):
    session = session_of(proto.SerializeToString(), device=device)
    for inputs in batches:
        with torch.no_grad():
            results = model([each.to(device) for each in inputs])
            want = [torch.from_dlpack(each).cpu() for each in results if each is not None]
        assert_equal(run(session, *inputs), want)


def catalogue_as_function():
    """A function that calls each op of the catalogue and its gradient ops once, and its tensors."""
    calls = {call.entry.name: call for call in SMALL_CALLS.values()}.values()
    make = TorchInputs("cpu")
    make.cast_target = torch.float16  # ONNX Runtime has no complex tensors
    flat, structure = tree_flatten([call.arguments(make) for call in calls])

    def function(tensors):
        rest, results = iter(tensors), []
        given = [next(rest) if torch.is_tensor(each) else each for each in flat]
        for call, arguments in zip(calls, tree_unflatten(given, structure), strict=True):
            results.append(y := call.op(*arguments))
            for name in call.entry.gradient_ops():
                results.append(getattr(ops, name)(**call.gradient_keywords(name, arguments, y, y)))
        return results

    return function, [each.detach().contiguous() for each in flat if torch.is_tensor(each)]


def test_every_built_in_op_and_its_gradient(device):
    """The catalogue's calls have fixed sizes. The calls written here take sizes that vary."""
    from_catalogue, fixed = catalogue_as_function()
    binary = [f"elementwise_{name}" for name in ["add", "sub", "mul", "div", "min", "max", "pow"]]

    def every_op(x, alpha, offsets, ids, *fixed):
        lists = [x, x[:, :2]], [offsets] * 2
        pooled, joined = (
            ops.sequence_pool(x, offsets, "max", 0.1),
            ops.sequence_pool_concat(*lists, ["sqrt", "last"]),
        )
        embedded = ops.emb_layernorm([ids, ids[:1]], [x, x], alpha, alpha)
        own, own_names = ([ids[0]], [offsets], [x]), {"pool_types": ["max"]}
        shared, weights = ([ids[0], ids[-1]], [offsets] * 2, [x]), [x[:, 0], x[:, 1]]
        shared_names = {"weights": weights, "pool_types": ["sum", "min"], "table_of": [0, 0]}
        bag = ops.embedding_pool(*own, **own_names)
        bags = ops.embedding_pool(*shared, **shared_names, pad_value=0.1)
        whole = ops.cast(x * 50, torch.int8)
        return [
            [getattr(ops, name)(x, alpha, axis=1) for name in binary],
            [getattr(ops, f"{name}_grad")(x, alpha, x, axis=1) for name in binary],
            [pooled, ops.sequence_pool_grad(x, offsets, pooled, "max")],
            [joined, ops.sequence_pool_concat_grad(*lists, joined, ["sqrt", "last"])],
            [embedded, ops.emb_layernorm_grad([ids, ids[:1]], [x, x], alpha, alpha, embedded)],
            [bag, ops.embedding_pool_grad(*own, bag, **own_names)],
            [bags, ops.embedding_pool_grad(*shared, bags, **shared_names)],
            ops.embedding_pool_sparse_grad(*shared, bags, **shared_names),
            [ops.prelu(-x, alpha, "channel"), ops.prelu_grad(-x, alpha, x, "channel")],
            ops.elementwise_add(x.T, 1).T.view(-1),  # which needs the result to keep x's layout
            ops.cast_grad(x, ops.cast(x, "float16"), "float16"),
            ops.quantized_elementwise(whole, whole, "mul", 0.02, 0.03, 0.1),
            from_catalogue(fixed),
        ]

    def inputs(*lengths):
        x, alpha = torch.rand(sum(lengths), 3).double(), torch.rand(3).double()
        ids = torch.randint(len(x), (len(lengths), len(x)))
        return [x, alpha, offsets_of(lengths), ids, *fixed]

    model = Model(every_op)
    proto = export(model, inputs(3, 0, 4), [1, 0, 1, 2, *[0] * len(fixed)])
    assert {node.op_type for node in proto.graph.node if node.domain} == set(ops.__all__)
    assert_runs_alike(proto, model, inputs(3, 0, 4), inputs(9, 1, 1, 5), inputs(1), device=device)


def test_the_layers_from_an_exported_program():
    def forward(embed, activate, pool, pool_both, ids, offsets):
        x = activate(embed(ids, ids))
        return pool(x, offsets), pool_both([x, x], [offsets, offsets])

    pools = SequencePool(), SequencePool(["min", "sum"])
    model = Model(forward, EmbLayerNorm([5, 7], 4), PReLU(4), *pools)
    inputs = [torch.tensor([0, 4, 2]), offsets_of([1, 2])]
    shapes = [[{0: torch.export.Dim("tokens")}, None]]
    program = torch.export.export(model, (inputs,), dynamic_shapes=shapes)
    assert "ext_tensor.prelu" in program.graph_module.code  # which ONNX alone replaces
    assert "ext_tensor.prelu" in program.run_decompositions().graph_module.code
    longer = [torch.arange(5), offsets_of([5, 0])]
    assert_runs_alike(export(program, inputs), model, inputs, longer)


def test_a_bound_op_brings_its_weights_and_a_branch_its_ops():
    table, weight = torch.randn(5, 4), torch.randn(4)
    embed = et.bind(ops.emb_layernorm, tables=[table], scale=weight, bias=weight, eps=0.1)
    halve = et.bind(ops.elementwise_mul, y=0.5)

    def forward(ids):
        branches = (lambda x: ops.elementwise_add(x, x)), (lambda x: ops.elementwise_max(x, 0))
        return torch.cond(ids[0] > 0, *branches, (halve(embed([ids])),))

    model, ids = Model(forward), torch.tensor([0, 4, 2])
    assert_runs_alike(export(model, [ids], [1]), model, [ids], [ids[1:]])


@pytest.mark.parametrize("optimize", [True, False])
def test_sizes_that_depend_on_the_data(shipped, optimize):
    def forward(x):
        kept, values = shipped.positives(x)
        return kept, ops.elementwise_mul(values, kept.shape[0]), x.new_ones(values.shape[0] + 1)

    model, x = Model(forward), torch.tensor([1.0, -2, 3, 4])
    proto = export(model, [x], [1], optimize=optimize)
    assert_runs_alike(proto, model, [x], [-x], [x[:0]], [torch.randn(50)])


def test_other_kinds_of_op(shipped, probes):
    norm = et.build([EXAMPLES / "rms_norm.c", EXAMPLES / "rms_norm_grad.c"], cuda=False)
    echoed = {"n": -7, "limit": 1e300, "label": "é, \\", "dtype": torch.int8, "flag": False}
    echoed |= {"bounds": [0.1, 2], "words": ["a,b", "\\", ""], "modes": ["up"], "flags": [True]}

    def forward(x, corners):
        return [
            norm.rms_norm(x, x),
            shipped.silu_and_mul(x),
            shipped.roi_crop(x.view(1, 2, 3), corners, 2),
            shipped.split(x, [1, 0, 5]),
            shipped.chunk(x, 3, out=[None, False, None])[::2],
            shipped.ones_like(corners),
            shipped.ones_like(corners, x),
            probes.presence(None, [x, corners]),
            probes.total([x, x]),
            probes.total([x], x),
            probes.total_grad([x], x[0])[0],
            torch.ops.probes.echo(**echoed),
            torch.ops.probes.echo(),
        ]

    model, inputs = Model(forward), [torch.randn(6), torch.tensor([[0, 1]])]
    with torch.inference_mode():
        proto = export(model, inputs)
    assert_runs_alike(proto, model, inputs)


def test_numbers_stay_exact():
    def forward(x, half, whole):
        return [
            ops.elementwise_sub(0.1, x),
            ops.elementwise_div(x, x.shape[0]),
            ops.elementwise_max(x, float("-inf")),
            ops.elementwise_mul(half, 1e-6),
            ops.elementwise_mul(half, x.shape[0]),
            ops.elementwise_add(whole, 2**53 + 1),
            ops.elementwise_max(whole, -(2**63)),
        ]

    def inputs(size):
        return [
            torch.randn(size, dtype=torch.float64),
            torch.tensor([3e4, 0.3]).half(),
            torch.arange(2),
        ]

    model = Model(forward)
    proto = export(model, inputs(3), [1, 0, 0])
    assert_runs_alike(proto, model, inputs(3), inputs(2049))

    # As a saved file has them.
    nodes = [node for node in proto.graph.node if node.domain]
    assert (nodes[0].domain, nodes[0].op_type) == ("ext_tensor", "elementwise_sub")
    assert [(a.name, a.s, a.i) for a in nodes[0].attribute] == [
        ("x__number", b"0.1", 0),
        ("axis", b"", -1),
    ]
    assert ("ext_tensor", 1) in [(each.domain, each.version) for each in proto.opset_import]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda lib, x: lib.add_rms_norm(x + 1, x + 2), "add_rms_norm: x is written in place"),
        (lambda lib, x: ops.cast(x, torch.complex64), "cast: y is complex64"),
        (lambda lib, x: ops.cast(torch.complex(x, x), torch.int8), "cast: x is complex64"),
        (
            lambda lib, x: lib.roi_crop(x[None, None], torch.zeros(1, 2).long(), x.shape[0]),
            "roi_crop: pooled_h depends on a dynamic size",
        ),
    ],
    ids=["in_place", "complex_output", "complex_input", "dynamic_attribute"],
)
def test_what_onnx_can_not_do_is_refused_by_name(shipped, function, message):
    with refused(torch.onnx.OnnxExporterError, message):
        export(Model(lambda x: (function(shipped, x), x + 1)), [torch.randn(4)], [1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_saved_output_is_left_out_and_a_nograd_one_is_kept():
    declared = et.build(LIBRARIES / "declared.cpp", name="declared_for_onnx")
    model = Model(lambda x: [declared.saves_square(x), declared.freezes_square(x)])
    proto = export(model, [torch.randn(3)])
    assert sorted(len(node.output) for node in proto.graph.node if node.domain) == [1, 2]
    assert_runs_alike(proto, model, [torch.randn(3)])


def test_the_program_that_was_exported_refuses_to_run_our_nodes():
    inputs = [torch.ones(2)]
    program = torch.onnx.export(
        Model(lambda x: ops.elementwise_add(x, x)), (inputs,), verbose=False
    )
    with refused(RuntimeError, "elementwise_add", "ONNX Runtime"):
        program.exported_program.module()(inputs)


def test_the_older_exporter_refuses_an_op_by_name(tmp_path):
    model = Model(lambda x: ops.elementwise_add(x, x))
    with refused(RuntimeError, "ext_tensor::elementwise_add"):
        torch.onnx.export(model, ([torch.ones(2)],), tmp_path / "model.onnx", dynamo=False)
