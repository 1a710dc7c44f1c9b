"""Every op and gradient on the catalogue's random cases, against its references. A GPU's results
are also compared with the CPU's."""

import math

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same
from support.catalogue import ENTRIES, OP_NAMES, expected, random_cases
from support.random_cases import SEEDS, flat
from support.reference import FNS, INTEGERS, PARTS
from support.rounding import Ball, parts_of
from support.tensors import LaidOut, blank, dtype_of, on_cpu, randn, tensor_of, values_of

COUNTS = {40: 16, 600: 16, 6000: 6, 70_000: 1}  # of cases, by their size
EXACT_OPS = ["cast", "prelu", *(f"elementwise_{fn}" for fn in FNS if fn != "pow")]


def results_of(case, device, into_out):
    """The outputs on the CPU, after a check that no input and no byte around one has changed."""
    memories = []

    def lay_out(operand):
        values = tensor_of(operand.stored, operand.dtype)
        laid_out = LaidOut(values, operand.layout, device, operand.shape)
        memories.append((laid_out.memory, laid_out.memory.clone()))
        return laid_out

    out = case.out(lambda o: blank(o.shape, o.dtype, o.layout, device) if into_out else None)
    results = flat(getattr(ops, case.op)(**case.arguments(lay_out), out=out))
    results = [r if r is None else on_cpu(r if into_out else r.copy_to("cpu")) for r in results]
    assert all(torch.equal(*pair) for pair in memories), f"an input was written in {case}"
    return results


@np.errstate(all="ignore")
def assert_inside(got, ball, dtype, note):
    assert dtype_of(got) == dtype, note
    got = parts_of(values_of(got)) if dtype in PARTS else values_of(got)
    low, high = ball.ends(PARTS.get(dtype, dtype))
    assert got.shape == low.shape, note
    right = np.where(np.isnan(low), np.isnan(got), (low <= got) & (got <= high))
    wrong = ~right & np.isfinite(ball.radius)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        count = f"{np.count_nonzero(wrong)} of {wrong.size} values are wrong"
        pytest.fail(f"{count}; at {at} is {got[at]}, not from {low[at]} to {high[at]} {note}")


def devices_agree_in_every_bit(case, output):
    """Elsewhere they agree to rounding, which follows from both lying in one Ball."""
    if case.op.removesuffix("_grad") not in EXACT_OPS:
        return case.op == "elementwise_pow" and output.dtype in INTEGERS
    terms = case.inputs.get("z_grad") or case.inputs.get("y_grad") or output
    return math.prod(terms.shape) == math.prod(output.shape)  # as nothing is summed


def check(case, device, into_out):
    outputs, results = flat(case.outputs), results_of(case, device, into_out)
    cpu_results = results if device == "cpu" else results_of(case, "cpu", into_out)
    for k, (output, want, got) in enumerate(zip(outputs, expected(case), results, strict=True)):
        note = f"in output {k} of {case.seed}, {'with' if into_out else 'without'} out: {case}"
        if not output:
            assert got is None, note
            continue
        if isinstance(want, Ball):
            assert_inside(got, want, output.dtype, note)
        else:
            assert_same(got, want, output.dtype, note=note)
        if device != "cpu" and devices_agree_in_every_bit(case, output):
            assert_same(got, cpu_results[k], note=f"beside the CPU, {note}")


@pytest.mark.parametrize("op", OP_NAMES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_match_the_reference_and_the_cpu(op, seed, device):
    for number, case in enumerate(random_cases(op, seed, COUNTS)):
        check(case, device, into_out=(seed + number) % 2 == 0)


@pytest.mark.parametrize("hidden", [4, 384, 5001])
@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 1e20), ("float32", 1e20), ("float64", 1e160)]
)
def test_an_embedding_whose_variance_overflows_gives_nan_and_not_its_bias(
    dtype, size, hidden, device
):
    table, ones = randn((2, hidden), dtype), tensor_of(np.ones(hidden), dtype, device)
    table[1, 0] = size
    arguments = [torch.arange(2, device=device)], [table.to(device)], ones, ones
    y = ops.emb_layernorm(*arguments)
    (table_grad,), _, _ = ops.emb_layernorm_grad(*arguments, randn((2, hidden), dtype).to(device))
    for got in (y, table_grad):
        assert got[0].isfinite().all() and got[1].isnan().all()


def test_every_built_in_op_is_in_the_catalogue_with_a_reference_and_a_small_call():
    assert sorted(ops.__all__) == sorted(OP_NAMES)
    for entry in ENTRIES.values():
        assert entry.small_calls, entry.name
        assert not entry.differentiable or (entry.expected_gradients and entry.in_numpy), entry.name


@pytest.mark.parametrize("op", OP_NAMES)
def test_the_reference_bounds_most_values_to_within_a_percent(op):
    tight = []
    for case in random_cases(op, 0, {100: 20}):
        for want in expected(case):
            if not isinstance(want, Ball):
                tight.append(1)
            elif want.middle.size:
                tight.append(np.mean(~(want.radius > 0.01 * np.maximum(abs(want.middle), 1))))
    assert np.mean(tight) > 0.7
