"""Makes the catalogue's calls with PyTorch tensors, and takes their gradients."""

import torch
from ext_tensor import ops

from support.catalogue import LARGE_CALLS, SMALL_CALLS
from support.tensors import offsets_of, randn


class TorchInputs:
    """A maker of tensors for the catalogue. support/inputs.py explains the methods."""

    cast_target = torch.complex128

    def __init__(self, device, dtype=torch.float64):
        self.device, self.dtype = device, dtype

    def floats(self, *shape, dtype="float32", low=None):
        values = randn(shape) if low is None else torch.rand(shape) + low
        return values.to(self.device, getattr(torch, dtype))

    def leaf(self, *shape, low=None):
        return self.floats(*shape, low=low).to(self.dtype).requires_grad_()

    def channels_last(self, *shape):
        x = self.leaf(*shape).detach()
        return x.contiguous(memory_format=torch.channels_last).requires_grad_()

    def int8s(self, *shape):
        return torch.randint(-128, 128, shape, dtype=torch.int8).to(self.device)

    def ids(self, rows, *shape):
        return torch.randint(rows, shape).to(self.device)

    def offsets(self, *lengths):
        return offsets_of(lengths, device=self.device)

    def for_model(self, *lengths):
        """The arguments of `model`, for sequences with those lengths."""
        weights = self.leaf(7, 6), self.leaf(6), self.leaf(6), self.leaf(6)
        return self.ids(7, sum(lengths)), self.offsets(*lengths), *weights


def small_call(label, device, dtype=torch.float64):
    """The op of one of the catalogue's small calls, and new arguments for it."""
    call = SMALL_CALLS[label]
    return call.op, list(call.arguments(TorchInputs(device, dtype)))


def large_call(label):
    """One of its large calls as a function of tensors, and a function that makes new CPU ones."""
    call = LARGE_CALLS[label]
    return call.function, lambda: call.tensors(TorchInputs("cpu"))


def model(ids, offsets, table, scale, bias, alpha):
    """Chains most of the built-in ops, for tests that are too slow to run op by op."""
    hidden = ops.emb_layernorm([ids], [table], scale, bias)
    hidden = ops.prelu(ops.elementwise_mul(hidden, scale), alpha, mode="channel")
    hidden = ops.elementwise_add(ops.elementwise_div(hidden, 3), bias, axis=1)
    pooled = ops.sequence_pool_concat([hidden, hidden[:, :2]], [offsets] * 2, ["max", "mean"])
    slots = [ids] * 2, [offsets] * 2, [table], [hidden[:, 0], hidden[:, 1]]
    bags = ops.embedding_pool(*slots, pool_types=["sum", "first"], table_of=[0, 0])
    joined = torch.cat([pooled, bags, ops.sequence_pool(hidden, offsets, pool_type="sqrt")], 1)
    return ops.cast(joined, table.dtype)


def leaves_of(arguments):
    """The tensors among them that require grad."""
    flat = torch.utils._pytree.tree_leaves(arguments)
    return [each for each in flat if isinstance(each, torch.Tensor) and each.requires_grad]


def with_leaves(arguments, leaves):
    """The arguments, with others in place of those that require grad."""
    rest = iter(leaves)
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda each: next(rest) if each.requires_grad else each, arguments
    )


def value_and_gradients(function, arguments):
    """The result, and each leaf's gradient of the sum of its squares."""
    y = function(*arguments)
    return y, torch.autograd.grad((y * y).real.sum(), leaves_of(arguments))


def kept_by(function):
    """The function's result, and the tensors that it saved for its backward."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        return function(), kept
