"""The child process of test_guard_pages.py. It runs ops on tensors that touch a guard page.

A guard page can't be read or written, so a kernel that goes one byte too far crashes. Each case is
printed before it runs, to show which one did. With the arguments KIND (read or write) and EDGE
(start or end), it goes too far on purpose.
"""

import ctypes
import functools
import itertools
import mmap
import resource
import sys
from dataclasses import replace

import ext_tensor as et
import numpy as np
from support import capsules
from support.catalogue import OP_NAMES, random_cases
from support.layouts import broadcast_strides, reach_of, strides_of
from support.paths import LIBRARIES
from support.random_cases import SEEDS, Case, Operand
from support.reference import SIZES

COUNTS = {20: 25, 150: 40, 900: 25, 9000: 10, 200_000: 2}  # of cases, by their size
STREAMED_BYTES = 12 << 20  # from which a kernel's stores bypass the cache
GUARD_BYTES = 64 << 20  # so that no stride steps over it
ARENA_BYTES = 256 << 20
PROT_NONE = 0

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@functools.cache
def arena(number):
    """The address of memory between two guards, and what keeps it mapped."""
    memory = mmap.mmap(-1, ARENA_BYTES + 2 * GUARD_BYTES, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + GUARD_BYTES
    for guard in (start - GUARD_BYTES, start + ARENA_BYTES):
        assert mprotect(guard, GUARD_BYTES, PROT_NONE) == 0
    return start, memory


def beside_guard(operand, number, edge, overhang=0):
    """The operand, with its last or first byte next to a guard. A misaligned one is a byte off."""
    size = SIZES[operand.dtype]
    stored = operand.shape if operand.stored is None else operand.stored.shape
    strides = strides_of(stored, operand.layout)
    before, after = reach_of(stored, strides)
    gap = (operand.layout == "misaligned") - overhang * size
    if 0 in stored:  # then nothing at all may be touched
        address = arena(number)[0] + (ARENA_BYTES if edge == "end" else -GUARD_BYTES // 2)
    elif edge == "end":
        address = arena(number)[0] + ARENA_BYTES - gap - (after + 1) * size
    else:
        address = arena(number)[0] + gap + before * size

    def view(shape):
        steps, code = broadcast_strides(strides, stored, shape), capsules.type_code(operand.dtype)
        return capsules.Producer(address, shape, steps, deleter=False, code=code, bits=8 * size)

    if operand.stored is not None and not overhang:
        target = view(stored)
        et.from_dlpack(target).copy_from(operand.stored)
    return view(operand.shape)


@functools.cache
def row_ops():
    return et.build(LIBRARIES / "rows.op", cuda=False)


def run(case, edge):
    print(f"{case.seed}, with guards at the {edge}: {case}", flush=True)
    numbers = itertools.count()

    def guarded(operand):
        return beside_guard(operand, next(numbers), edge)

    op = getattr(et.ops, case.op, None) or getattr(row_ops(), case.op)
    op(**case.arguments(guarded), out=case.out(guarded))


def dense(dtype, *shape):
    return Operand(dtype, shape, "dense", np.ones(shape, np.int8))


def streamed_cases():
    """Outputs past STREAMED_BYTES, in rows that end in mid-vector."""
    for dtype, width in [("float32", 1021), ("float16", 67)]:
        rows = STREAMED_BYTES // SIZES[dtype] // width + 1
        x, row = dense(dtype, rows, width), dense(dtype, width)
        y, row_out = replace(x, stored=None), replace(row, stored=None)
        ids = Operand("int64", (rows,), "dense", np.arange(rows))
        offsets = Operand("int64", (rows + 1,), "dense", np.arange(rows + 1))
        embedding = {"ids": [ids], "tables": [x], "scale": row, "bias": row}
        bags = {"ids": [ids], "offsets": [offsets], "tables": [x]}
        sums = {"pool_types": ["sum"]}
        for op, inputs, attributes, outputs in [
            ("cast", {"x": replace(x, dtype="int8")}, {"dtype": dtype}, [y]),
            ("elementwise_add", {"x": x, "y": x}, {}, [y]),
            ("elementwise_add", {"x": replace(x, layout="transposed"), "y": row}, {}, [y]),
            ("elementwise_mul_grad", {"x": x, "y": row, "z_grad": x}, {}, [y, row_out]),
            ("sequence_pool", {"x": x, "offsets": offsets}, {}, [y]),
            ("sequence_pool_grad", {"x": x, "offsets": offsets, "y_grad": x}, {}, [y]),
            ("emb_layernorm", embedding, {}, [y]),
            ("emb_layernorm_grad", embedding | {"y_grad": x}, {}, [[y], row_out, row_out]),
            ("embedding_pool", bags, sums, [y]),
            ("embedding_pool_grad", bags | {"y_grad": x}, sums, [[y], []]),
        ]:
            yield Case(inputs, attributes, outputs, op, "streamed")


def row_cases():
    """The row layer loads whole vectors, and may read past a row's end if another row follows."""
    shapes = [(1, 7), (65, 1), (66, 5), (3, 33), (130, 47), (9, 128), (5, 203), (2, 5001)]
    for dtype, shape in itertools.product(["bfloat16", "float32", "float64"], shapes):
        x, row = dense(dtype, *shape), dense(dtype, shape[1])
        inputs = {"x": x, "weight": row, "bias": row}
        yield Case(inputs, {}, [replace(x, stored=None)], "norm", "rows")


def overhang(kind, edge):
    """A cast whose input or output has one element in the guard."""
    x = dense("float32", 37)
    print(f"a {kind} past the {edge}", flush=True)
    source, out = (beside_guard(x, n, edge, kind == k) for n, k in enumerate(["read", "write"]))
    et.ops.cast(source, "float32", out=out)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.argv[1:]:
        sys.exit(overhang(*sys.argv[1:]))
    et.set_num_threads(3)
    seeded = (case for seed in SEEDS for op in OP_NAMES for case in random_cases(op, seed, COUNTS))
    for case in itertools.chain(seeded, streamed_cases(), row_cases()):
        run(case, "end")
        run(case, "start")
    print("finished on", et.cpu_isa())
