"""The child process of test_load.py. It makes a million calls on the device that it is given, and
prints how much the memory in use grew."""

import ctypes
import gc
import json
import math
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import ext_tensor as et
import torch
from ext_tensor import ops

CALLS = 1_000_000


def mixed_calls(device):
    rows = 4
    x, alpha = torch.ones(rows, 8, device=device), torch.ones(8, device=device)
    t, weight, out = et.from_dlpack(x), et.from_dlpack(alpha), torch.empty_like(x)
    offsets = et.from_dlpack(torch.tensor([0, 1, rows], device=device))
    ids, bad_ids = (et.from_dlpack(torch.full((rows,), n, device=device)) for n in (1, rows))
    array, transposed = x.cpu().numpy(), et.from_dlpack(torch.ones(8, rows, device=device).t())
    layer = et.bind(ops.prelu, alpha=alpha, mode="channel")
    saved, leaf = layer.to_bytes(), x.clone().requires_grad_()

    bags, biggest = ([ids], [offsets], [t]), {"pool_types": ["max"]}
    pooled = ops.embedding_pool(*bags, **biggest)

    def refused(error, call):
        def expecting():
            with suppress(error):
                call()
                et.synchronize()
                raise AssertionError("the call was not refused")

        return expecting

    quick = [
        lambda: ops.elementwise_add(x, x),
        lambda: ops.elementwise_mul(t, 1.5),
        lambda: ops.elementwise_sub(x, t, out=out),
        lambda: ops.elementwise_div(array, array),
        lambda: ops.elementwise_mul_grad(t, weight, t),
        lambda: ops.quantized_elementwise(t.cast("int8"), weight, "add", 1, 1, 1),
        lambda: ops.prelu_grad(t, weight, t, "channel", out=(False, None)),
        lambda: ops.sequence_pool(transposed, offsets),
        lambda: ops.sequence_pool_concat([t, t], [offsets, offsets], ["sum", "max"]),
        lambda: ops.emb_layernorm([ids], [t], weight, weight),
        lambda: ops.cast(t, "bfloat16"),
        lambda: et.from_dlpack(t.__dlpack__(max_version=(1, 0))),
        lambda: et.from_dlpack(array).__dlpack__(),
        lambda: transposed.contiguous().reshape(-1),
        lambda: layer(t),
        refused(ValueError, lambda: ops.elementwise_add(t, offsets.cast("float32"))),
        refused(TypeError, lambda: ops.sequence_pool_concat([t, 1], [offsets] * 2, ["sum"] * 2)),
    ]
    slow = [
        lambda: torch.from_dlpack(ops.elementwise_max(et.from_dlpack(x), t)),
        lambda: ops.elementwise_pow(leaf, x),
        lambda: ops.emb_layernorm_grad([ids], [t], weight, weight, t),
        lambda: ops.embedding_pool(*bags, **biggest),
        lambda: ops.embedding_pool_grad(*bags, pooled, **biggest),
        lambda: ops.embedding_pool_sparse_grad(*bags, pooled, **biggest),
        refused(IndexError, lambda: ops.embedding_pool([bad_ids], [offsets], [t], **biggest)),
        lambda: t.copy_to("cpu").copy_to(device),
        lambda: et.Bound.from_bytes(saved, device)(x),
        refused(IndexError, lambda: ops.emb_layernorm([bad_ids], [t], weight, weight)),
    ]
    return quick * 4 + slow


def bytes_in_use_on_gpu():
    """By this process alone, as other tests share the GPU."""
    pool_of_pointer, used_bytes = 17, 7  # attributes, as cuda.h numbers them
    driver, ours = ctypes.CDLL("libcuda.so.1"), torch.from_dlpack(et.empty(1, place="cuda"))
    address, pool, used = ctypes.c_uint64(ours.data_ptr()), ctypes.c_void_p(), ctypes.c_uint64()
    assert driver.cuPointerGetAttribute(ctypes.byref(pool), pool_of_pointer, address) == 0
    assert driver.cuMemPoolGetAttribute(pool, used_bytes, ctypes.byref(used)) == 0
    assert used.value > 0
    return used.value + torch.cuda.memory_allocated()


def memory_in_use(device):
    gc.collect()
    et.release_cached_memory()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    use = {"resident": pages * mmap.PAGESIZE, "python": sys.getallocatedblocks()}
    return use | ({} if device == "cpu" else {"gpu": bytes_in_use_on_gpu()})


def repeat(calls, rounds):
    for _ in range(rounds):
        for call in calls:
            call()


if __name__ == "__main__":
    device = sys.argv[1]
    calls = mixed_calls(device)
    rounds = math.ceil(CALLS / len(calls))
    repeat(calls, rounds // 4)  # which fills the caches
    before = memory_in_use(device)
    repeat(calls, rounds)
    growth = {key: used - before[key] for key, used in memory_in_use(device).items()}
    print(json.dumps({"rounds": rounds} | growth))
