"""The Llama example's layers, and the benchmark's Llama, on tiny models with random weights."""

import copy
import importlib

import pytest
import torch
from support.paths import ROOT

from bench import llama
from bench.llama_model import Size
from bench.measure import Failures, Peers

pytestmark = pytest.mark.slow

TINY = Size(hidden=64, blocks=3, heads=4, kv_heads=2, mlp=176, vocabulary=301, batch=2, length=48)


@pytest.fixture
def swap_layers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("llama_layers").swap_layers


def stock_model(**changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=TINY.hidden,
        num_hidden_layers=TINY.blocks,
        num_attention_heads=TINY.heads,
        num_key_value_heads=TINY.kv_heads,
        intermediate_size=TINY.mlp,
        vocab_size=TINY.vocabulary,
        rms_norm_eps=1e-3,  # large enough to show if it is not passed on
        **changes,
    )
    model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:  # all ones at first, which would hide a norm in the wrong place
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


@pytest.mark.parametrize("count", [{}, {"num_items_in_batch": 50}], ids=["mean", "given count"])
def test_swapped_layers_give_the_stock_logits_loss_and_gradients(swap_layers, device, count):
    stock = stock_model().to(device)
    ours = swap_layers(copy.deepcopy(stock))
    tokens = torch.randint(TINY.vocabulary, (2, 9), device=device)
    labels = tokens.clone()
    labels[1, 5:] = -100

    def results(model):
        output = model(tokens, labels=labels, **count)
        output.loss.backward()
        return output.logits, output.loss, {name: p.grad for name, p in model.named_parameters()}

    torch.testing.assert_close(results(ours), results(stock))


def test_swapped_layers_generate_the_stock_tokens(swap_layers):
    stock = stock_model().eval()
    ours = swap_layers(copy.deepcopy(stock))
    prompt = torch.randint(TINY.vocabulary, (1, 5))
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6) for model in (ours, stock)))


def test_a_model_with_another_activation_is_refused(swap_layers):
    with pytest.raises(ValueError, match="llama with gelu"):
        swap_layers(stock_model(hidden_act="gelu"))


def test_the_benchmark_leaves_out_a_contestant_with_a_wrong_layer(device):
    eager = llama.EAGER
    layers = {
        "ours": llama.contestants(device, Peers.NONE)["ours"],
        "exchanged": eager._replace(swiglu=lambda gate, up: eager.swiglu(up, gate)),
    }
    failures = Failures()
    steps = llama.measure_steps(TINY, device, layers, failures)
    assert list(steps) == ["ours"]
    assert (steps["ours"].peak_bytes > 0) == (device == "cuda")
    assert not failures.ours
    assert len(failures.peers) == 1 and "exchanged: ValueError: loss" in failures.peers[0]
