"""One call of each kind of kernel, large enough to be split between threads and blocks."""

import torch
from ext_tensor import ops

from support.tensors import offsets_of, randn

LENGTHS = [3, 0, 9000, 129, 1, 700, 4097, *[7] * 200]


def _codes():
    return torch.randint(-128, 128, (301, 1001), dtype=torch.int8)


def _pool():
    return [randn((sum(LENGTHS), 23)), offsets_of(LENGTHS)]


def _concat():
    return [[randn((sum(LENGTHS), w)) for w in (3, 16, 9)], [offsets_of(LENGTHS)] * 3]


def _embedding():
    ids = [torch.randint(50, (7, 101)), torch.randint(50, (1, 101))]
    return [ids, [randn((50, 389)), randn((50, 389))], randn(389), randn(389)]


def _bags():
    ids, weights = [torch.randint(50, (sum(LENGTHS),)) for _ in range(3)], [randn(sum(LENGTHS))] * 3
    return [ids, [offsets_of(LENGTHS)] * 3, [randn((50, 16)), randn((50, 9))], weights]


def _pool_bags(*inputs):
    return ops.embedding_pool(*inputs, pool_types=["sum", "max", "last"], table_of=[0, 1, 0])


# Each is a call, and a function that makes new random CPU tensors for it.
WORKLOADS = {
    "cast": (lambda x: ops.cast(x, "bfloat16"), lambda: [randn(300_007)]),
    "transposed": (ops.elementwise_add, lambda: [randn((517, 603)), randn((603, 517)).t()]),
    "pow": (ops.elementwise_pow, lambda: [torch.rand(6007, 49), randn(49)]),
    "number": (lambda x: ops.elementwise_mul(x, 0.1), lambda: [randn(300_007, "float16")]),
    "quantized": (
        lambda x, y: ops.quantized_elementwise(x, y, "pow", 0.03, 0.02, 0.05),
        lambda: [_codes(), _codes()],
    ),
    "prelu": (lambda x, a: ops.prelu(x, a, "channel"), lambda: [randn((97, 63, 49)), randn(63)]),
    "pool": (ops.sequence_pool, _pool),
    "giant_pool": (ops.sequence_pool, lambda: [randn((100_003, 5)), offsets_of([100_003])]),
    "concat": (lambda *a: ops.sequence_pool_concat(*a, ["sum", "max", "sqrt"]), _concat),
    "emb_layernorm": (ops.emb_layernorm, _embedding),
    "embedding_pool": (_pool_bags, _bags),
}
