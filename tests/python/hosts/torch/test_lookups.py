"""The layers EmbeddingBag and EmbeddingPool, and pools of jagged nested tensors."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ext_tensor import ops, synchronize
from ext_tensor.torch import EmbeddingBag, EmbeddingPool, SequencePool
from support.asserts import refused
from support.tensors import offsets_of
from torch import nn
from torch.nested import nested_tensor_from_jagged
from torch.nn.utils import parametrize
from torch.testing import assert_close

F64 = torch.float64
ROWS, PAD = 7, 2
IDS = [1, PAD, 5, 1, PAD, PAD, 6, 0, PAD]
LENGTHS = [0, 4, 2, 3, 0]  # so one bag holds only padding


def outcome(layer, *arguments, of=None):
    """The result, and the gradients of the weights and of the arguments that need one."""
    y = layer(*arguments)
    given = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
    leaves = [x for x in given if x is not None and x.requires_grad]
    y_grad = torch.arange(y.numel(), dtype=y.dtype, device=y.device).view_as(y).cos()
    return y, *torch.autograd.grad(y, [*(of or layer).parameters(), *leaves], y_grad)


def summed(results):
    return [x.coalesce() if x.is_sparse else x for x in results]


def pair(device, **options):
    """Ours and PyTorch's, with a padding row that would show if it were read."""
    ours, stock = (
        kind(ROWS, 3, device=device, dtype=F64, **options)
        for kind in (EmbeddingBag, nn.EmbeddingBag)
    )
    if stock.padding_idx is not None:
        stock.weight.data[stock.padding_idx] = 100
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def bags(device, dtype="int64"):
    """Ids, and offsets with the last one."""
    return torch.tensor(IDS, device=device), offsets_of(LENGTHS, dtype, device)


def weights_for(ids):
    return torch.randn(ids.shape, dtype=F64, device=ids.device, requires_grad=True)


def with_holes(values, filler):
    """The sequences of LENGTHS, with a row of `filler` before each and after the last."""
    hole = values.new_full((1, *values.shape[1:]), filler)
    spaced = torch.cat([part for rows in values.split(LENGTHS) for part in (hole, rows)] + [hole])
    starts = offsets_of([length + 1 for length in LENGTHS], device=values.device) + 1
    return spaced, starts, torch.tensor(LENGTHS, device=values.device)


# ---- EmbeddingBag ----


@pytest.mark.parametrize("padding_idx", [None, PAD, PAD - ROWS])
@pytest.mark.parametrize(
    ("mode", "sparse"),
    [("sum", False), ("mean", False), ("max", False), ("sum", True), ("mean", True)],
)
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_a_bag_gives_what_pytorch_s_does(mode, sparse, padding_idx, include_last_offset, device):
    options = {"padding_idx": padding_idx, "include_last_offset": include_last_offset}
    ours, stock = pair(device, mode=mode, sparse=sparse, **options)
    ids, offsets = bags(device)
    offsets = offsets if include_last_offset else offsets[:-1]
    calls = [(ids, offsets), (ids.int(), offsets), (ids, offsets.int())]
    if not include_last_offset:
        calls += [(ids.view(3, 3), None), (ids.int().view(3, 3).t(), None)]
    calls += [(*call, weights_for(call[0])) for call in calls if mode == "sum"]
    for call in calls:
        assert "EmbeddingBag" not in ours(*call).grad_fn.name()  # which is PyTorch's
        assert_close(summed(outcome(ours, *call)), summed(outcome(stock, *call)))


@pytest.mark.parametrize("options", [{}, {"padding_idx": PAD}, {"sparse": True}], ids=str)
@pytest.mark.parametrize("bag_count", [0, 3])
def test_a_bag_takes_no_ids(options, bag_count, device):
    ours, _ = pair(device, **options)
    zeros = partial(torch.zeros, device=device)
    y, gradient = outcome(ours, zeros(0).long(), zeros(bag_count).long())
    assert_close((y, gradient.to_dense()), (zeros(bag_count, 3).double(), zeros(ROWS, 3).double()))


def test_padding_that_is_nan_reaches_neither_a_result_nor_a_gradient(device):
    ours, _ = pair(device, mode="sum", padding_idx=PAD, include_last_offset=True)
    ids, offsets = bags(device)
    weights = weights_for(ids)
    wanted = outcome(ours, ids, offsets, weights)
    ours.weight.data[PAD] = weights.data[ids == PAD] = torch.nan
    assert_close(outcome(ours, ids, offsets, weights), wanted)


@pytest.mark.parametrize("options", [{"max_norm": 0.5}, {"scale_grad_by_freq": True}], ids=str)
def test_two_forwards_may_share_a_backward_whatever_the_options(options, device):
    ids, results = bags(device)[0].view(3, 3), []
    for layer in pair(device, **options):
        y = layer(ids[:2]).sum() + layer(ids[1:]).square().sum()
        results.append((y, layer.weight, torch.autograd.grad(y, layer.weight)))
    assert_close(*results)


def test_a_pretrained_bag_is_ours_and_frozen():
    layer = EmbeddingBag.from_pretrained(torch.eye(3), mode="sum", sparse=True)
    y = layer(torch.tensor([[0, 2]]))
    assert (type(layer), y.tolist(), y.requires_grad) == (EmbeddingBag, [[1, 0, 1]], False)


@pytest.mark.parametrize(
    ("options", "spoil"),
    [
        ({}, lambda ids, offsets: (ids,)),
        ({}, lambda ids, offsets: (ids.view(3, 3), offsets)),
        ({}, lambda ids, offsets: (ids.view(1, 3, 3),)),
        ({}, lambda ids, offsets: (ids, offsets[None])),
        ({}, lambda ids, offsets: (ids.float(), offsets)),
        ({}, lambda ids, offsets: (ids, offsets, weights_for(ids))),
        ({"mode": "sum"}, lambda ids, offsets: (ids, offsets, weights_for(ids[1:]))),
        ({"mode": "sum"}, lambda ids, offsets: (ids, offsets, weights_for(ids).float())),
        ({"mode": "min"}, lambda ids, offsets: (ids, offsets)),
        ({"mode": "max", "sparse": True}, lambda ids, offsets: (ids, offsets)),
    ],
)
def test_a_malformed_call_raises_pytorch_s_error(options, spoil):
    errors = []
    for layer in pair("cpu", **options):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            layer(*spoil(*bags("cpu")))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("padding_idx", [None, PAD])
def test_a_bad_id_or_offset_is_refused(padding_idx, device):
    ours, _ = pair(device, padding_idx=padding_idx, include_last_offset=True)

    def call(ids, offsets):
        ours(torch.tensor(ids, device=device), torch.tensor(offsets, device=device))
        synchronize()

    with refused(IndexError, "embedding_pool", "70"):
        call([1, 70], [0, 2])
    for offsets in [0, 9, 2], [0, -1, 2], [0, 1], [1, 2]:
        with refused(ValueError, "embedding_pool", "offsets"):
            call([1, 3], offsets)


@pytest.mark.parametrize("sparse", [False, True])
def test_under_autocast_the_weights_take_the_table_s_dtype(sparse, device):
    layer = EmbeddingBag(ROWS, 3, mode="sum", sparse=sparse, device=device)
    ids = bags(device)[0].view(3, 3)
    weights = weights_for(ids).detach().bfloat16().requires_grad_()
    with torch.autocast(device):
        *got, weights_grad = summed(outcome(layer, ids, None, weights))
    *wanted, exact = summed(outcome(layer, ids, None, weights.float()))
    assert_close((got, weights_grad), (wanted, exact.bfloat16()))


# ---- EmbeddingPool ----

TABLE_OF, POOLS = [1, 0, 1], ["sum", "max", "mean"]


def three_slots(device, **options):
    """A layer, whose last table has no slot, and its ids and offsets."""
    layer = EmbeddingPool([ROWS, 9, 4], [2, 5, 1], POOLS, table_of=TABLE_OF, **options)
    ids, offsets = bags(device, "int32")
    return layer.to(device, F64), [ids, ids.flip(0), ids + 2], [offsets] * 3


def test_each_slot_is_a_bag_on_its_table(device):
    layer, ids, offsets = three_slots(device)

    def stock(ids, offsets):
        slots = zip(ids, TABLE_OF, offsets, POOLS, strict=True)
        ys = [F.embedding_bag(i, layer.tables[k], o[:-1], mode=mode) for i, k, o, mode in slots]
        return torch.cat(ys, 1) + 0 * layer.tables[2].sum()

    assert_close(outcome(layer, ids, offsets), outcome(stock, ids, offsets, of=layer))
    assert layer(ids, offsets).shape[1] == layer.output_dim


def test_a_sparse_gradient_holds_just_the_rows_that_were_looked_up(device):
    layer, ids, offsets = three_slots(device, pad_value=3.0)
    weights = [weights_for(ids[0]), weights_for(ids[1]).detach(), weights_for(ids[2])]
    dense = outcome(layer, ids, offsets, weights)
    layer.sparse = True
    sparse = outcome(layer, ids, offsets, weights)
    assert_close([x.to_dense() for x in sparse], dense)
    rows = [x.indices()[0].tolist() for x in sparse[1:4]]
    assert rows == [[0, 1, 2, 5, 6], [0, 1, 2, 3, 4, 5, 6, 7, 8], []]


def test_a_sparse_step_leaves_a_frozen_table_alone(device):
    layer, ids, offsets = three_slots(device, sparse=True)
    layer.tables[0].requires_grad_(False)
    before = copy.deepcopy(layer.tables)
    layer(ids, offsets).sum().backward()
    torch.optim.SparseAdam([layer.tables[1]]).step()
    assert layer.tables[0].grad is None
    assert (layer.tables[1] != before[1]).all()


def test_a_parametrized_table_is_used_as_it_is_computed():
    layer, ids, offsets = three_slots("cpu")
    twin = copy.deepcopy(layer)
    twin.tables[0].data.tanh_()
    parametrize.register_parametrization(layer.tables, "0", nn.Tanh())
    assert_close(layer(ids, offsets), twin(ids, offsets))


def test_a_pool_says_what_does_not_match():
    with refused(TypeError, "as [5]"):
        EmbeddingPool(5, 2)
    with refused(ValueError, "2 tables", "embedding_dim has 1"):
        EmbeddingPool([5, 5], [2])
    with refused(ValueError, "3 slots", "pool_type has 2"):
        EmbeddingPool([5, 5], 2, ["sum", "max"], table_of=[0, 1, 1])
    with refused(ValueError, "table_of[1] is 2"):
        EmbeddingPool([5, 5], 2, table_of=[0, 2])
    layer, ids, offsets = three_slots("cpu")
    with refused(ValueError, "3 slots", "ids has 2"):
        layer(ids[:2], offsets[:2])
    with refused(TypeError, "ids must be a list"):
        layer(ids[0], offsets[0])
    with refused(TypeError, "ids[0] needs offsets"):
        layer(ids)


# ---- Both layers ----


def padded_bag(device, **options):
    ids, offsets = bags(device)
    layer, _ = pair(device, mode="sum", padding_idx=PAD, **options)
    return layer, ids, offsets[:-1], weights_for(ids)


both_layers = pytest.mark.parametrize("make", [padded_bag, three_slots])


@both_layers
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), torch.fx.symbolic_trace],
    ids=["deep", "pickled", "fx"],
)
def test_a_copy_or_a_trace_acts_alike(make, sparse, duplicate):
    layer, *arguments = make("cpu", sparse=sparse)
    assert_close(outcome(duplicate(layer), *arguments), outcome(layer, *arguments))


@both_layers
@pytest.mark.parametrize("sparse", [False, True])
def test_a_layer_compiles_and_a_dense_one_to_one_graph(make, sparse, device, fresh_compiler):
    layer, *arguments = make(device, sparse=sparse)
    compiled = torch.compile(layer, fullgraph=not sparse, backend="aot_eager")
    assert_close(outcome(compiled, *arguments), outcome(layer, *arguments))


@both_layers
def test_a_sparse_layer_exports(make):
    layer, *arguments = make("cpu", sparse=True)
    program = torch.export.export(layer, tuple(arguments))
    assert "embedding_pool" in str(program.graph)
    assert_close(program.module()(*arguments), layer(*arguments))


@pytest.mark.gpu
@both_layers
@pytest.mark.parametrize("sparse", [False, True])
def test_a_layer_and_its_backward_replay_in_a_cuda_graph_on_new_ids(make, sparse):
    layer, ids, *others = make("cuda", sparse=sparse)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        outcome(layer, ids, *others)
    with torch.cuda.graph(graph, stream=stream):
        captured = outcome(layer, ids, *others)
    for each in ids if isinstance(ids, list) else [ids]:
        each.copy_((each * 2) % 5)
    graph.replay()
    got = [x.detach().to_dense() for x in captured]
    del captured  # whose autograd nodes belong to the other stream
    assert_close(got, [x.to_dense() for x in outcome(layer, ids, *others)])


# ---- Jagged nested tensors ----


def jagged(values, holes, filler=torch.nan):
    if holes:
        return nested_tensor_from_jagged(*with_holes(values, filler))
    return nested_tensor_from_jagged(values, offsets_of(LENGTHS, device=values.device))


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(
    "pool",
    [
        SequencePool("max"),
        lambda x: SequencePool("max")([x]),
        lambda x: ops.sequence_pool(x, pool_type="max"),
        lambda x: ops.sequence_pool_concat([x], pool_types=["max"]),
    ],
    ids=["layer", "layer of lists", "op", "concat"],
)
def test_a_jagged_tensor_is_pooled_as_its_values_are(pool, holes, device):
    x = torch.randn(len(IDS), 3, device=device, requires_grad=True)
    plain, offsets = SequencePool("max"), offsets_of(LENGTHS, device=device)
    got = outcome(lambda x: pool(jagged(x, holes)), x, of=plain)
    assert_close(got, outcome(plain, x, offsets))


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("way", ["bag", "bag by PyTorch", "pool", "op"])
def test_jagged_ids_and_weights_are_looked_up_as_their_values_are(way, holes, device):
    max_norm = 1e3 if way == "bag by PyTorch" else None
    bag, stock = pair(device, mode="sum", max_norm=max_norm)
    pool = EmbeddingPool([ROWS], 3, "sum")
    pool.tables[0] = bag.weight
    ids, offsets = bags(device)

    def look_up(weights):
        x = jagged(ids, holes, -1)
        spaced = with_holes(weights, torch.nan)[0] if holes else weights
        w = nested_tensor_from_jagged(spaced, x.offsets(), x.lengths())
        if way == "op":
            return ops.embedding_pool([x], None, [bag.weight], [w], pool_types=["sum"])
        return pool([x], weights=[w]) if way == "pool" else bag(x, per_sample_weights=w)

    weights = weights_for(ids)
    assert_close(outcome(look_up, weights, of=bag), outcome(stock, ids, offsets[:-1], weights))


def test_a_pool_of_a_jagged_tensor_compiles_and_traces(device, fresh_compiler):
    x, model = torch.randn(len(IDS), 3, device=device), nn.Sequential(SequencePool("sqrt"))
    wanted = model[0](x, offsets_of(LENGTHS, device=device))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(jagged(x, False)), wanted)
    assert_close(torch.fx.symbolic_trace(model)(jagged(x, True)), wanted)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_that_can_t_be_pooled_is_refused_with_advice():
    x, ids = jagged(torch.ones(len(IDS), 3), False), jagged(torch.tensor(IDS), False)
    with refused(TypeError, "x needs offsets", "torch.jagged"):
        SequencePool()(x.values())
    with refused(TypeError, "sequence_pool: x", "torch.jagged"):
        ops.sequence_pool(torch.nested.nested_tensor([torch.ones(2, 3)]))
    with refused(ValueError, "ragged in dim 1"):
        SequencePool()(x.transpose(1, 2))
    with refused(TypeError, "x is a nested tensor", "leave out offsets"):
        ops.sequence_pool(x, x.offsets())
    with refused(TypeError, "elementwise_add: x is a nested tensor", "values()"):
        ops.elementwise_add(x, 1)
    with refused(ValueError, "weights must be nested on the same offsets"):
        EmbeddingBag(ROWS, 3, mode="sum")(ids, None, jagged(torch.ones(len(IDS)), False))
