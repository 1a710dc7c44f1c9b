"""backward() through ops: what it gives, what it keeps, and what it refuses."""

import weakref

import ext_tensor as et
import ext_tensor.torch
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from support.catalogue import TRAINABLE_CALLS
from support.torch_calls import (
    TorchInputs,
    kept_by,
    leaves_of,
    model,
    small_call,
    value_and_gradients,
    with_leaves,
)
from torch.autograd import forward_ad, gradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

leaf = TorchInputs("cpu").leaf


class Calls(TorchDispatchMode):
    """Records what each of our ops returns."""

    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace != "aten":
            self.results[func.name()] = result
        return result


def addresses_kept_by(call):
    return {x.data_ptr() for x in kept_by(call)[1]}


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_gradients_match_finite_differences(case, device):
    op, arguments = small_call(case, device)
    assert gradcheck(lambda *leaves: op(*with_leaves(arguments, leaves)), leaves_of(arguments))


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_a_gradient_does_not_depend_on_which_others_are_wanted(case, device):
    op, arguments = small_call(case, device)
    leaves = leaves_of(arguments)
    for leaf, want in zip(leaves, value_and_gradients(op, arguments)[1], strict=True):
        alone = with_leaves(arguments, [x if x is leaf else x.detach() for x in leaves])
        assert_close(value_and_gradients(op, alone)[1][0], want)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_complex_gradients_follow_pytorch(name, device):
    x, y = (torch.randn(s, dtype=torch.complex128).to(device).requires_grad_() for s in [(2, 3), 3])
    assert gradcheck(getattr(ops, f"elementwise_{name}"), (x, y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_number_or_a_cpu_scalar_may_stand_on_either_side(dtype, device):
    x = TorchInputs(device, dtype).leaf(5, low=1)
    scalar = torch.tensor(1.5, dtype=torch.promote_types(dtype, torch.float32), requires_grad=True)
    for ours, theirs in [(ops.elementwise_div, torch.div), (ops.elementwise_sub, torch.sub)]:
        for pair in [(x, 3), (0.5, x), (x, scalar), (scalar, x)]:
            got = torch.autograd.grad(ours(*pair).sum(), leaves_of(pair))
            want = torch.autograd.grad(theirs(*pair).sum(), leaves_of(pair))
            assert_close(got, want, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_a_gradient_that_is_not_wanted_is_not_computed(device):
    make = TorchInputs(device)
    xs = [make.leaf(3, 2).detach(), make.leaf(3, 2), make.leaf(3, 2).detach()]
    pooled = ops.sequence_pool_concat(xs, [make.offsets(1, 2)] * 3, ["sum"] * 3)
    loss = ops.prelu(pooled, make.leaf(1).detach()).sum()
    with Calls() as calls:
        loss.backward()
    assert calls.results["ext_tensor::prelu_grad"][1] is None
    assert len(calls.results["ext_tensor::sequence_pool_concat_grad"]) == 1


@pytest.mark.parametrize("wants", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "min", "max", "pow"])
def test_an_elementwise_op_keeps_no_more_than_pytorchs(name, wants):
    x, y = (leaf(4, low=1).detach().requires_grad_(want) for want in wants)
    ours, theirs = getattr(ops, f"elementwise_{name}"), getattr(torch, name)
    assert addresses_kept_by(lambda: ours(x, y)) <= addresses_kept_by(lambda: theirs(x, y))


def test_casts_pools_and_embeddings_keep_only_what_they_read():
    make = TorchInputs("cpu")
    x, other, offsets = make.leaf(5, 2), make.leaf(5, 2), make.offsets(2, 3)
    assert not addresses_kept_by(lambda: ops.cast(x, "float32"))
    for kind in "sum", "mean", "sqrt", "first", "last":
        assert addresses_kept_by(lambda kind=kind: ops.sequence_pool(x, offsets, kind)) == {
            offsets.data_ptr()
        }
    concat = addresses_kept_by(
        lambda: ops.sequence_pool_concat([x, other], [offsets] * 2, ["sum", "MAX"])
    )
    assert concat == {offsets.data_ptr(), other.data_ptr()}
    ids, scale = make.ids(5, 3), make.leaf(2)
    embedded = addresses_kept_by(lambda: ops.emb_layernorm([ids], [x], scale, make.leaf(2)))
    assert embedded == {ids.data_ptr(), x.data_ptr(), scale.data_ptr()}


def test_activations_go_as_soon_as_nothing_needs_them(trainable):
    weight = leaf(3)
    added, multiplied = weight * 2, weight * 3
    y = ops.elementwise_mul(ops.elementwise_add(added, weight), multiplied)
    result = trainable.grow(y, torch.zeros(3).double())[0]
    loss = result.sum()
    watched = [weakref.ref(each) for each in (added, multiplied, result)]
    del added, multiplied, y, result
    assert watched[0]() is None
    assert watched[1]() is not None
    loss.backward()
    assert [each() for each in watched] == [None] * 3


def test_a_saved_input_that_was_changed_is_noticed():
    x, weight = torch.ones(3).double(), leaf(3)
    y = ops.elementwise_mul(x, weight)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_keep_a_channels_last_layout(device):
    make = TorchInputs(device)
    x, bias = make.channels_last(2, 3, 4, 5), make.leaf(3)
    y = ops.prelu(ops.elementwise_add(x, bias, axis=1), bias, "channel")
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].stride() == x.stride()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant, device):
    arguments = TorchInputs(device).for_model(3, 0, 5)
    want = torch.autograd.grad(model(*arguments).sum(), leaves_of(arguments))
    checkpoint(model, *arguments, use_reentrant=reentrant).sum().backward()
    assert_close([each.grad for each in leaves_of(arguments)], list(want), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_autograd_follows_each_call_of_one_shape(device):
    offsets = torch.tensor([0, 3], device=device)
    for pool_type, power in ("sum", 2), ("max", 2), ("mean", 3), ("sum", 4):
        x = torch.arange(1.0, 4.0, device=device)[:, None].requires_grad_()
        loss = ops.sequence_pool(ops.elementwise_pow(x, power), offsets, pool_type).sum()
        (want,) = torch.autograd.grad(loss, x, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        assert_close(x.grad, want, rtol=0, atol=0)


def test_other_kinds_of_array_may_go_with_a_tensor_that_requires_grad():
    x = leaf(4, 2)
    weights = torch.arange(2.0).double().numpy()[::-1]
    offsets = et.from_dlpack(torch.tensor([0, 4]))
    ops.sequence_pool(ops.elementwise_mul(weights, x), offsets, "sum").sum().backward()
    assert x.grad.tolist() == [[1, 0]] * 4


def test_a_bad_call_fails_as_it_does_without_a_gradient():
    x = leaf(2, 3)
    with refused(ValueError, "elementwise_add", "[2, 3]", "[4]"):
        ops.elementwise_add(x, leaf(4))
    with refused(TypeError, "elementwise_add", "y is float32"):
        ops.elementwise_add(x, torch.ones(3))
    with refused(ValueError, "prelu", "mode is 'some'"):
        ops.prelu(x, leaf(1), "some")
    with refused(TypeError, "prelu", "alpha is missing"):
        ops.prelu(x)
    with refused(TypeError, "cast", "'half-ish'"):
        ops.cast(x, "half-ish")
    with refused(TypeError, "sequence_pool_concat", "offsets must be a list"):
        ops.sequence_pool_concat([x], torch.tensor([0, 2]), ["sum"])


def test_third_party_ops_train_in_every_form(trainable, probes):
    zeros = torch.zeros(4).double()
    assert gradcheck(lambda x: trainable.grow(x, zeros), leaf(4))
    assert gradcheck(lambda x: tuple(trainable.two_parts(x)), leaf(6))
    assert gradcheck(trainable.above, leaf(9))
    xs = [torch.randn(2, requires_grad=True), torch.randn(3), torch.randn((), requires_grad=True)]
    probes.total(xs).backward()
    assert [x.grad if x.grad is None else x.grad.tolist() for x in xs] == [[1, 1], None, 1]


def test_an_output_that_is_skipped_or_unused_counts_as_zero(trainable):
    x, zeros = leaf(4), torch.zeros(4).double()
    nothing, twice = trainable.grow(x, zeros, out=(False, None))
    assert nothing is None
    assert torch.autograd.grad(twice.sum(), x)[0].tolist() == [2] * 4
    nothing, second = trainable.two_parts(x, out=[False, None])
    assert nothing is None
    assert torch.autograd.grad(second.sum(), x)[0].tolist() == [0, 0, 1, 1]


def test_an_op_without_a_gradient_runs_but_its_backward_says_so(shipped):
    y = shipped.silu_and_mul(torch.ones(2, 4, requires_grad=True))
    with refused(RuntimeError, "silu_and_mul has no gradient", "silu_and_mul_grad"):
        y.sum().backward()


def test_an_input_without_a_gradient_is_named(trainable):
    y, _ = trainable.grow(leaf(2), leaf(2))
    with refused(RuntimeError, "grow has no gradient for shift", "shift_grad"):
        y.sum().backward()


def test_results_that_cannot_depend_on_a_gradient_do_not_ask_for_one(shipped):
    x = torch.ones(3, requires_grad=True)
    assert not shipped.ones_like(x).requires_grad
    assert not shipped.positives(x)[0].requires_grad
    assert not ops.cast(x, "int32").requires_grad


def test_a_second_derivative_is_refused():
    x = leaf(3)
    (first,) = torch.autograd.grad(ops.elementwise_mul(x, x).sum(), x, create_graph=True)
    assert_close(first, 2 * x)
    with refused(RuntimeError, "elementwise_mul_grad", "no second derivative"):
        first.sum().backward()
    with refused(RuntimeError, "no second derivative"):
        torch.func.grad(torch.func.grad(lambda x: ops.elementwise_mul(x, x)))(torch.tensor(2.0))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_refused():
    x = torch.ones(3)
    with forward_ad.dual_level(), refused(RuntimeError, "prelu: x has a tangent"):
        ops.prelu(forward_ad.make_dual(x, x), x[:1])
    with refused(RuntimeError, "forward-mode"):
        torch.func.jvp(lambda x: ops.elementwise_mul(x, 2), (x,), (x,))


def test_out_is_refused_where_a_gradient_would_be_lost():
    plain, weight = torch.ones(1), torch.nn.Parameter(torch.ones(1))
    for alpha, out in [(weight, plain.clone()), (plain, weight)]:
        with refused(RuntimeError, "prelu: out=", "requires grad"):
            ops.prelu(plain, alpha, out=out)


def test_a_plain_call_skips_the_dispatcher(device, monkeypatch):
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    monkeypatch.setitem(et._library.builtins._in_torch, "elementwise_add", lambda *_: None)

    def dispatched(*arguments):
        return ops.elementwise_add(*arguments) is None

    with torch.device(device):  # which is a mode
        assert dispatched(weight, 1)
    assert not dispatched(weight, 1)
    assert not dispatched(weight.detach(), 1)
    with torch.no_grad(), torch.autocast(device):
        assert not dispatched(weight, weight)


def test_an_input_is_read_only_when_its_declaration_says(trainable):
    x = torch.ones(3).double()

    def readable(mode, modes, first, second):
        return trainable.readable(x, x, [x, x], mode, modes, out=(None, first, second))[0].tolist()

    assert readable("high", ["level", "down"], False, None) == [True, True, False, True]
    assert readable("down", ["UP", "level"], False, False) == [False, False, True, False]
