"""A call of each built-in op that has a gradient, and a model of them all, at any size."""

import torch
from ext_tensor import ops

from support.reference import POOLS
from support.tensors import offsets_of


class Inputs:
    def __init__(self, device, dtype=torch.float64):
        self.device, self.dtype = device, dtype

    def leaf(self, *shape, low=None):
        values = torch.randn(shape) if low is None else torch.rand(shape) + low
        return values.to(self.device, self.dtype).requires_grad_()

    def ids(self, rows, *shape):
        return torch.randint(rows, shape).to(self.device)

    def offsets(self, *lengths):
        return offsets_of(lengths, device=self.device)

    def channels_last(self, *shape):
        x = self.leaf(*shape).detach()
        return x.contiguous(memory_format=torch.channels_last).requires_grad_()

    def for_model(self, *lengths):
        weights = self.leaf(7, 6), self.leaf(6), self.leaf(6), self.leaf(6)
        return self.ids(7, sum(lengths)), self.offsets(*lengths), *weights


def model(ids, offsets, table, scale, bias, alpha):
    hidden = ops.emb_layernorm([ids], [table], scale, bias)
    hidden = ops.prelu(ops.elementwise_mul(hidden, scale), alpha, mode="channel")
    hidden = ops.elementwise_add(ops.elementwise_div(hidden, 3), bias, axis=1)
    pooled = ops.sequence_pool_concat([hidden, hidden[:, :2]], [offsets] * 2, ["max", "mean"])
    slots = [ids] * 2, [offsets] * 2, [table], [hidden[:, 0], hidden[:, 1]]
    bags = ops.embedding_pool(*slots, pool_types=["sum", "first"], table_of=[0, 0])
    joined = torch.cat([pooled, bags, ops.sequence_pool(hidden, offsets, pool_type="sqrt")], 1)
    return ops.cast(joined, table.dtype)


def _binary(name):
    return lambda m: (f"elementwise_{name}", m.leaf(2, 3, 4, low=0.5), m.leaf(3, low=0.5), 1)


def _pool(kind):
    return lambda m: ("sequence_pool", m.leaf(7, 2, 3), m.offsets(3, 0, 4), kind)


# Each gives an op's name, and its arguments.
CASES = {
    **{name: _binary(name) for name in ["add", "sub", "mul", "div", "min", "max", "pow"]},
    "both_stretch": lambda m: ("elementwise_mul", m.leaf(3, 1), m.leaf(1, 4)),
    "channels_last": lambda m: ("elementwise_add", m.leaf(3, 1, 1), m.channels_last(2, 3, 4, 5)),
    "prelu_all": lambda m: ("prelu", m.leaf(2, 3), m.leaf(1)),
    "prelu_channel": lambda m: ("prelu", m.channels_last(2, 3, 2, 2), m.leaf(3), "channel"),
    "prelu_nhwc": lambda m: ("prelu", m.leaf(2, 4, 3), m.leaf(3), "channel", "NHWC"),
    "prelu_element": lambda m: ("prelu", m.leaf(2, 4, 3), m.leaf(12), "element"),
    "cast": lambda m: ("cast", m.leaf(3, 2), torch.complex128),
    **{f"pool_{kind}": _pool(kind) for kind in POOLS},
    "pool_concat": lambda m: (
        "sequence_pool_concat",
        [m.leaf(5, 2), m.leaf(3, 2, 2), m.leaf(4)],
        [m.offsets(2, 3), m.offsets(0, 3), m.offsets(3, 1)],
        ["mean", "max", "last"],
    ),
    "emb_layernorm": lambda m: (
        "emb_layernorm",
        [m.ids(5, 2, 3), m.ids(4, 1, 3)],
        [m.leaf(5, 6), m.leaf(4, 6)],
        m.leaf(6),
        m.leaf(6),
    ),
    "embedding_pool": lambda m: (
        "embedding_pool",
        [m.ids(5, 4), m.ids(4, 3)],
        [m.offsets(1, 3), m.offsets(0, 3)],
        [m.leaf(5, 2), m.leaf(4, 3)],
        [],  # how a schema spells an absent list
        ["max", "mean"],
    ),
    "embedding_pool_shared_and_weighted": lambda m: (
        "embedding_pool",
        [m.ids(4, 4), m.ids(5, 3), m.ids(4, 2)],
        [m.offsets(1, 3), m.offsets(0, 3), m.offsets(2, 0)],
        [m.leaf(5, 2), m.leaf(4, 3)],
        [m.leaf(4), m.leaf(3), m.leaf(2)],
        ["sqrt", "min", "last"],
        [1, 0, 1],
        0.5,
    ),
}


def leaves_of(arguments):
    flat = torch.utils._pytree.tree_leaves(arguments)
    return [each for each in flat if isinstance(each, torch.Tensor) and each.requires_grad]


def with_leaves(arguments, leaves):
    """The arguments, with others in place of those that require grad."""
    rest = iter(leaves)
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda each: next(rest) if each.requires_grad else each, arguments
    )


def value_and_gradients(function, arguments):
    y = function(*arguments)
    return y, torch.autograd.grad((y * y).real.sum(), leaves_of(arguments))
