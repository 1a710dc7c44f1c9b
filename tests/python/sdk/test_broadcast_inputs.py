"""The ops of libraries/samplewise.c in NumPy, bound ops, ONNX Runtime and `ext-tensor check`.

They have `broadcast` inputs and `float32 | float64` outputs, or are pointwise with many tensors.
"""

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor._check.cases import Draws, Unfit, make_case
from support.asserts import refused
from support.command_line import ext_tensor
from support.samplewise import Reference, every_case, inputs_of
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def as_torch(results):
    return [torch.from_dlpack(each) for each in tree_leaves(results)]


@every_case
def test_numpy_gets_the_reference_values(samplewise, case):
    name, inputs = inputs_of(case)
    got = getattr(samplewise, name)(*[x.numpy() for x in inputs])
    assert_close(as_torch(got), tree_leaves(getattr(Reference, name)(*inputs)))


def test_a_pointwise_op_takes_twelve_inputs_of_which_the_first_may_be_absent(samplewise):
    others = [np.full(3, 2.0**n) for n in range(1, 11)]
    assert samplewise.add_many(np.ones((2, 1)), *others, 0.5).tolist() == [[2047.5] * 3] * 2
    assert samplewise.add_many(None, *others, 0.5).tolist() == [2046.5] * 3


def test_a_pointwise_op_with_no_output_writes_its_strided_inputs(samplewise):
    p, velocity = np.ones((2, 3), np.float16), np.full((3, 2), 2, np.float32)
    assert samplewise.momentum(p, velocity.T, np.float16([1, 2, 3])) is None
    assert p.tolist() == [[0, -0.5, -1]] * 2
    assert velocity.T.tolist() == [[2, 3, 4]] * 2


def test_one_of_several_outputs_may_be_an_input(samplewise):
    a = np.float32([1, -3])
    y, _, positive = samplewise.blend(a, 1, 2, out=(a, None, None))
    assert y is a
    assert (a.tolist(), positive.tolist()) == ([4, -4], [True, False])


def test_an_input_of_rank_0_takes_nothing_larger(samplewise):
    with refused(ValueError, "noisy: seed has shape [2], but must be []"):
        samplewise.noisy(np.ones(2), 0, np.arange(2))


@every_case
def test_a_bound_op_holds_any_of_the_inputs(samplewise, case):
    name, inputs = inputs_of(case)
    op, want = getattr(samplewise, name), getattr(Reference, name)(*inputs)
    for i, held in enumerate(et.bind(op).inputs[: len(inputs)]):
        bound = et.Bound.from_bytes(et.bind(op, **{held: inputs[i]}).to_bytes())
        assert_close(as_torch(bound(*inputs[:i], *inputs[i + 1 :])), tree_leaves(want))


def test_a_bound_op_infers_with_named_dims(samplewise):
    gated = et.bind(samplewise.gated, keep=np.ones(4, bool), scale=np.float32([2]))
    x = "float32", ("B", "S", 4)
    assert gated.infer(x, ("float32", ("B", 1, 4))) == x
    with refused(ValueError, "keep has shape [4], but must broadcast to [..., H], which is [B, 5]"):
        gated.infer(("float32", ("B", 5)))
    for dtype, wide in ("bfloat16", "float32"), ("float64", "float64"):
        assert et.bind(samplewise.signs).infer((dtype, ("B", 4)))[1] == (wide, ("B",))
    blend = et.bind(samplewise.blend, alpha=2).infer(("float16", ("B", 1)), ("float16", (4,)))
    assert blend == tuple((dtype, ("B", 4)) for dtype in ("float16", "float32", "bool"))


def test_onnx_runtime_infers_the_outputs(samplewise):
    from support.onnx_models import run, session_of

    session = session_of("""(double[B, 4] x, bool[4] keep, double scale, double[B, 1] gate)
        => (y, sign, size) {
            y = samplewise.gated(keep, x, scale, gate)
            sign, size = samplewise.signs(y)
        }""")
    assert [(each.type, each.shape) for each in session.get_outputs()] == [
        ("tensor(double)", ["B", 4]),
        ("tensor(double)", ["B", 4]),
        ("tensor(double)", ["B"]),
    ]
    x, keep = np.arange(8.0).reshape(2, 4), np.arange(4) < 3
    assert run(session, x, keep, 2.0, [[0.0], [1.0]])[2].tolist() == [4, 24]
    with refused(Exception, "gate has shape [3, 1], but must broadcast"):
        run(session, x, keep, 2.0, np.ones((3, 1)))


@pytest.mark.slow
def test_check_finds_nothing_wrong_with_right_ops_and_makes_only_valid_calls(samplewise):
    names = [name for name in samplewise.__all__ if name != "runs"]
    checked = ext_tensor(
        "check", samplewise.path, "--calls", 15, *[f"--op={name}" for name in names]
    )
    assert checked.count("ok, 15 calls on cpu\n") == len(names), checked


def test_check_varies_how_an_input_is_broadcast(samplewise):
    seen = set()
    for seed in range(200):
        try:
            inputs = make_case(samplewise._declarations["gated"], Draws(seed, 4096, None)).tensors()
        except Unfit:
            continue
        x, gate = inputs["x"].shape, inputs["gate"].shape if "gate" in inputs else None
        assert gate is None or np.broadcast_shapes(gate, x) == x
        seen.add("absent" if gate is None else (len(gate) == len(x), gate == x))
    assert seen == {"absent", (True, True), (True, False), (False, False)}
