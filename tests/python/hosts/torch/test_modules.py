"""The layers PReLU, SequencePool and EmbLayerNorm, against PyTorch's and Transformers' own."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from ext_tensor.torch import EmbLayerNorm, PReLU, SequencePool
from support.asserts import refused
from support.tensors import offsets_of
from support.torch_calls import TorchInputs, leaves_of
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

PAD = 0


def randomized(module, device=None):
    """With no weight left at a value, such as 0 or 1, that could hide a mistake."""
    for weight in module.parameters():
        nn.init.normal_(weight)
    return module.to(device=device, dtype=torch.float64)


def outcome(function, module, *arguments, **keywords):
    """The result, and the gradients of the arguments and of the module's weights."""
    torch.manual_seed(1)
    y = function(*arguments, **keywords)
    leaves = leaves_of([arguments, keywords]) + list(module.parameters())
    y_grad = torch.randn(y.shape, dtype=y.dtype, device=y.device)
    return y, torch.autograd.grad(y, leaves, y_grad, allow_unused=True)


def assert_alike(ours, theirs, *arguments, **keywords):
    """`theirs` is a module with weights of its own, or a function of those of ours."""
    owner = theirs if isinstance(theirs, nn.Module) else ours
    assert_close(
        outcome(ours, ours, *arguments, **keywords), outcome(theirs, owner, *arguments, **keywords)
    )


def tiny(family="Bert", device=None, **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=11,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=9,
        pad_token_id=PAD,
        **settings,
    )
    return randomized(getattr(transformers, f"{family}Model")(config), device)


def tokens(device):
    return torch.tensor([[3, 7, 3, 10, 1], [5, 3, PAD, PAD, PAD]], device=device)


def is_fused(module, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(*arguments)
    return "aten::embedding" not in [event.name for event in profile.events()]


# ---- PReLU ----


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 4, 5)])
def test_prelu_loads_the_state_of_pytorchs_and_acts_like_it(count, shape, device):
    theirs = randomized(nn.PReLU(count), device)
    ours = PReLU(count, device=device, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    assert_alike(ours, theirs, TorchInputs(device).leaf(*shape))


@pytest.mark.parametrize("shape", [(), (5,)])
def test_prelu_with_one_weight_takes_an_input_without_channels(shape):
    theirs, ours = nn.PReLU(init=0.5).double(), PReLU(init=0.5).double()
    assert_alike(ours, theirs, -TorchInputs("cpu").leaf(*shape, low=1))


@pytest.mark.parametrize(
    ("settings", "weight_shape"),
    [({"data_format": "NHWC"}, (4,)), ({"mode": "element"}, (3, 4))],
    ids=["NHWC", "element"],
)
def test_prelu_lays_its_weights_out_by_mode_and_format(settings, weight_shape, device):
    ours = randomized(PReLU(torch.Size(weight_shape).numel(), **settings), device)

    def formula(x):
        return torch.where(x > 0, x, ours.weight.view(weight_shape) * x)

    assert_alike(ours, formula, TorchInputs(device).leaf(2, 3, 4))


def test_prelu_refuses_an_input_with_other_channels():
    with refused(ValueError, "3", "5"):
        PReLU(3)(torch.ones(2, 5))


# ---- SequencePool ----


def pooled(x, lengths, reduce, pad_value=0.0):
    pad = x.new_full(x.shape[1:], pad_value)
    return torch.stack([reduce(rows, 0) if len(rows) else pad for rows in x.split(lengths)])


def test_a_pool_takes_the_mean_and_pads_with_zero_by_default(device):
    x, offsets = TorchInputs(device).leaf(7, 3), offsets_of([3, 0, 4], device=device)
    assert_alike(SequencePool(), lambda x, _: pooled(x, [3, 0, 4], torch.mean), x, offsets)


@pytest.mark.parametrize(
    ("pool_type", "reducers"),
    [("sum", [torch.sum, torch.sum]), (("max", "mean"), [torch.amax, torch.mean])],
    ids=["one type", "a type for each"],
)
def test_a_pool_joins_the_results_of_a_list(pool_type, reducers, device):
    make, lengths = TorchInputs(device), [[2, 0, 3], [0, 1, 3]]

    def formula(xs, _):
        slots = zip(xs, lengths, reducers, strict=True)
        return torch.cat([pooled(*slot, pad_value=-2.0) for slot in slots], dim=1)

    xs, offsets = [make.leaf(5, 2), make.leaf(4, 3)], [make.offsets(*each) for each in lengths]
    assert_alike(SequencePool(pool_type, pad_value=-2.0), formula, xs, offsets)


def test_a_pool_with_several_types_refuses_a_single_input():
    with refused(TypeError, "pool_type"):
        SequencePool(["sum", "max"])(torch.ones(3, 2), offsets_of([3]))


# ---- EmbLayerNorm ----


@pytest.mark.parametrize("as_list", [False, True])
def test_the_embedding_layer_normalises_the_sum_of_its_tables_rows(as_list, device):
    ours, make = randomized(EmbLayerNorm([7, 4], 6, eps=0.1), device), TorchInputs(device)
    ids = [make.ids(7, 2, 3), make.ids(4, 1, 3)]

    def formula(*_):
        rows = ours.tables[0](ids[0]) + ours.tables[1](ids[1])
        return F.layer_norm(rows, (6,), ours.norm.weight, ours.norm.bias, 0.1)

    assert_alike(ours, formula, *([ids] if as_list else ids))


def test_the_embedding_layer_asks_for_a_list_of_row_counts():
    with refused(TypeError, "num_embeddings must list", "[100]"):
        EmbLayerNorm(100, 8)


def test_from_bert_shares_the_weights_and_keeps_their_names():
    bert = tiny()
    before = bert.state_dict(keep_vars=True)
    bert.embeddings = EmbLayerNorm.from_bert(bert.embeddings)
    after = bert.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)


@pytest.mark.parametrize("training", [False, True])
def test_a_bert_with_our_embeddings_gives_the_same_results_and_gradients(training, device):
    stock = tiny(device=device).train(training)
    ours, ids = copy.deepcopy(stock), tokens(device)
    ours.embeddings = EmbLayerNorm.from_bert(ours.embeddings)

    def run(bert):
        return outcome(lambda: bert(ids, attention_mask=ids != PAD).last_hidden_state, bert)

    assert_close(run(ours), run(stock))


KEYWORDS = {
    "token_type_ids": lambda make: {"token_type_ids": make.ids(2, 2, 5)},
    "position_ids": lambda make: {"position_ids": make.ids(9, 2, 5)},
    "one_row_of_positions": lambda make: {"position_ids": make.ids(9, 1, 5)},
    "inputs_embeds": lambda make: {"input_ids": None, "inputs_embeds": make.leaf(2, 5, 8)},
}


@pytest.mark.parametrize("case", KEYWORDS)
def test_from_bert_takes_berts_other_arguments(case, device):
    stock = tiny(device=device).embeddings
    keywords = {"input_ids": tokens(device)} | KEYWORDS[case](TorchInputs(device))
    assert_alike(EmbLayerNorm.from_bert(stock), stock, **keywords)


@pytest.mark.parametrize("name", ["cache_length", "past_key_values_length"])
def test_from_bert_counts_positions_on_from_a_cache(name):
    stock, ids = tiny().embeddings.eval(), tokens("cpu")
    wanted = stock(ids, position_ids=torch.arange(3, 8)[None])
    assert_close(EmbLayerNorm.from_bert(stock)(ids, **{name: 3}), wanted)


def test_the_padding_row_gets_no_gradient(device):
    ours, ids = EmbLayerNorm.from_bert(tiny(device=device).embeddings.eval()), tokens(device)
    ours(ids).square().sum().backward()
    touched = ours.word_embeddings.weight.grad.any(dim=1).nonzero().flatten()
    assert touched.tolist() == sorted(set(ids.flatten().tolist()) - {PAD})


def test_from_bert_asks_for_ids_or_embeddings():
    with refused(TypeError, "input_ids", "inputs_embeds"):
        EmbLayerNorm.from_bert(tiny().embeddings)()


@pytest.mark.parametrize("family", ["DistilBert", "Roberta", "XLMRoberta", "MPNet", "Electra"])
def test_from_bert_stands_in_for_berts_relatives(family, device):
    stock = tiny(family, device).eval()
    ours, ids = copy.deepcopy(stock), tokens(device)
    ours.embeddings = EmbLayerNorm.from_bert(ours.embeddings)
    assert_close(*(outcome(lambda m=m: m(ids).last_hidden_state, m) for m in (ours, stock)))
    assert is_fused(ours.embeddings, ids)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Nystromformer", {}), ("Yoso", {}), ("BigBird", {"rescale_embeddings": True})],
)
def test_from_bert_refuses_a_layer_that_computes_something_else(family, settings):
    with refused(TypeError, f"{family}Embeddings", "another result"):
        EmbLayerNorm.from_bert(tiny(family, **settings).embeddings)


def test_from_bert_refuses_a_module_with_other_layers():
    with refused(TypeError, "word_embeddings", "BertModel"):
        EmbLayerNorm.from_bert(tiny())


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class LowRank(nn.Module):
    """Like the wrappers of LoRA, it shows the weight of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Parameter(torch.ones_like(base.weight[:, :1]))

    weight = property(lambda self: self.base.weight)

    def forward(self, ids):
        return self.base(ids) + self.extra[ids] * torch.arange(8, device=ids.device)


def set_own_forward(table):
    table.forward = lambda ids: 2 * F.embedding(ids, table.weight)  # as offloading does


# Each changes what the children of an embedding layer do.
CHANGES = {
    "hook": lambda e: e.word_embeddings.register_forward_hook(lambda _, __, y: y.square()),
    "pre-hook": lambda e: e.word_embeddings.register_forward_pre_hook(lambda _, ids: ids[0] // 2),
    "hook on the norm": lambda e: e.LayerNorm.register_forward_hook(lambda _, __, y: -y),
    "backward hook": lambda e: e.LayerNorm.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "pruning": lambda e: prune.l1_unstructured(e.word_embeddings, "weight", 0.5),
    "weight norm": lambda e: nn.utils.parametrizations.weight_norm(e.position_embeddings),
    "max_norm": lambda e: setattr(e.word_embeddings, "max_norm", 0.5),
    "scale_grad_by_freq": lambda e: setattr(e.word_embeddings, "scale_grad_by_freq", True),
    "sparse": lambda e: setattr(e.word_embeddings, "sparse", True),
    "subclass": lambda e: setattr(e.word_embeddings, "__class__", Scaled),
    "wrapper": lambda e: setattr(e, "word_embeddings", LowRank(e.word_embeddings)),
    "own forward": lambda e: set_own_forward(e.word_embeddings),
    "another norm": lambda e: setattr(e, "LayerNorm", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_child_takes_effect_at_the_next_call(change, device):
    stock, ids = tiny(device=device).embeddings.eval(), tokens(device)
    ours = EmbLayerNorm.from_bert(copy.deepcopy(stock))
    assert is_fused(ours, ids)
    for layer in ours, stock:
        CHANGES[change](layer)
    assert_alike(ours, stock, ids)


def test_the_layer_is_fused_again_once_a_hook_is_removed():
    layer, ids = EmbLayerNorm([11], 8), tokens("cpu")
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not is_fused(layer, ids)
    assert is_fused(layer, ids)


def test_a_model_with_frozen_embeddings_trains_under_reentrant_checkpointing():
    bert = tiny().train()
    bert.embeddings = EmbLayerNorm.from_bert(bert.embeddings).requires_grad_(False)
    bert.gradient_checkpointing_enable({"use_reentrant": True})
    bert.enable_input_require_grads()
    bert(tokens("cpu")).last_hidden_state.square().sum().backward()
    assert all(each.grad is not None for each in bert.encoder.parameters())


# ---- Every layer ----

# Each gives a layer, and its arguments.
LAYERS = {
    "PReLU": lambda make: (PReLU(4, data_format="NHWC"), make.leaf(2, 3, 4)),
    "SequencePool": lambda make: (SequencePool("max", 1.0), make.leaf(5, 2), make.offsets(2, 0, 3)),
    "SequencePool_of_lists": lambda make: (
        SequencePool(["sqrt", "min"]),
        [make.leaf(5, 2), make.leaf(3, 4)],
        [make.offsets(2, 3), make.offsets(0, 3)],
    ),
    "EmbLayerNorm": lambda make: (
        EmbLayerNorm([7, 4], 6, 0.1),
        make.ids(7, 2, 3),
        make.ids(4, 2, 3),
    ),
    "from_bert": lambda make: (
        EmbLayerNorm.from_bert(tiny().embeddings.eval()),
        tokens(make.device),
    ),
}


class Pair(nn.Sequential):
    def forward(self, first, second):
        return self[0](first, second)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deep", "pickled"]
)
def test_a_copy_of_a_layer_acts_alike_with_weights_of_its_own(name, duplicate):
    layer, *arguments = LAYERS[name](TorchInputs("cpu"))
    twin = duplicate(randomized(layer))
    assert_alike(twin, layer, *arguments)
    assert not {p.data_ptr() for p in twin.parameters()} & {
        p.data_ptr() for p in layer.parameters()
    }


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_compiles_to_one_graph(name, device, fresh_compiler):
    layer, *arguments = LAYERS[name](TorchInputs(device))
    compiled = torch.compile(randomized(layer, device), fullgraph=True, backend="aot_eager")
    assert_alike(compiled, layer, *arguments)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_made_on_the_meta_device_gives_shapes_and_then_takes_weights(name):
    layer, *arguments = LAYERS[name](TorchInputs("cpu"))
    wanted = randomized(layer)(*arguments)
    with torch.device("meta"):
        hollow, *stand_ins = LAYERS[name](TorchInputs("meta"))
    y = hollow.double()(*stand_ins)
    assert (y.device.type, y.shape, y.dtype) == ("meta", wanted.shape, wanted.dtype)
    hollow.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert_alike(hollow, layer, *arguments)


@pytest.mark.parametrize("name", ["PReLU", "SequencePool", "EmbLayerNorm", "from_bert"])
def test_fx_traces_a_layer(name):
    layer, *arguments = LAYERS[name](TorchInputs("cpu"))
    traced = torch.fx.symbolic_trace(nn.Sequential(layer) if len(arguments) == 1 else Pair(layer))
    assert_close(randomized(traced)(*arguments), layer(*arguments))


def test_the_layers_make_their_weights_on_the_device_and_in_the_dtype_given():
    where = {"device": "meta", "dtype": torch.bfloat16}
    weights = [*PReLU(3, **where).parameters(), *EmbLayerNorm([7, 4], 6, **where).parameters()]
    assert [(each.device.type, each.dtype) for each in weights] == [("meta", torch.bfloat16)] * 5
