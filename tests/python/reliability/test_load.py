"""Results stay right with many threads calling at once, and memory stays flat over a million
calls."""

import itertools
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.catalogue import OP_NAMES, random_case
from support.processes import run_script
from support.random_cases import flat
from support.streams import stall
from support.tensors import bytes_of, tensor_of

THREADS, ROUNDS = 8, 3
SIZE = 100_000  # elements: enough for several blocks of a GPU, and threads of a CPU


def large_random_call(op, device):
    for seed in itertools.count():
        case = random_case(op, seed, SIZE)
        shapes = [operand.shape for operand in flat(list(case.inputs.values()))]
        is_large = max(map(math.prod, shapes)) > SIZE // 2 and max(map(len, shapes)) < 6
        if is_large and all(flat(case.outputs)):
            break

    def on_device(operand):
        return tensor_of(np.broadcast_to(operand.stored, operand.shape), operand.dtype, device)

    return partial(getattr(ops, op), **case.arguments(on_device))


def bits_of(results):
    return [bytes_of(each) for each in flat(results)]


def test_eight_threads_on_eight_streams_give_the_serial_results(device):
    x, alpha = torch.randn(SIZE // 100, 100, device=device), torch.randn(100)
    calls = [large_random_call(op, device) for op in OP_NAMES]
    wants = [bits_of(call()) for call in calls]
    wants += [bits_of(ops.prelu(x, alpha.to(device), "channel")), bits_of(x - x * 2)]

    # The threads race to copy these weights to the device, and to read a tensor that isn't ready.
    calls.append(partial(et.bind(ops.prelu, alpha=alpha, mode="channel"), x))
    imported = et.from_dlpack(x)
    if device == "cuda":
        torch.cuda.synchronize()
        stall()
    calls.append(partial(ops.elementwise_sub, x, ops.elementwise_mul(imported, 2)))
    start = threading.Barrier(THREADS, timeout=60)

    def wrong_calls(thread):
        order = np.random.default_rng(thread).permutation(len(OP_NAMES) * ROUNDS) % len(OP_NAMES)
        order = [*[-1, -2][:: 1 if thread % 2 else -1], *order, -1, -2]
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            start.wait()
            results = [calls[k]() for k in order]
            return [k for k, got in zip(order, results, strict=True) if bits_of(got) != wants[k]]

    with ThreadPoolExecutor(THREADS) as pool:
        wrong = {k for each in pool.map(wrong_calls, range(THREADS)) for k in each}
    assert not {[*OP_NAMES, "the bound op", "the shared tensor"][k] for k in wrong}


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_calls(device):
    done = run_script("reliability.million_calls", device)
    assert done.returncode == 0, done.stderr
    growth = json.loads(done.stdout)
    # Each bound is half of the least that one leak in every round would take.
    assert growth["resident"] < 16 * growth["rounds"]
    assert growth["python"] < growth["rounds"] / 2
    assert growth.get("gpu", 0) < growth["rounds"] / 2
