"""What each rank runs for test_sharding.py: checks of DTensors against plain tensors.

Its arguments are a device and a folder, into which each rank writes how each check ended. If a
check fails on only one rank, the others wait for it until they time out.
"""

import copy
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path

import ext_tensor as et
import torch
from ext_tensor import ops
from ext_tensor.torch import EmbLayerNorm, PReLU
from support import samplewise
from support.asserts import refused
from support.builds import build_shipped
from support.catalogue import SMALL_CALLS
from support.paths import LIBRARIES
from support.torch_calls import small_call
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

CHECKS = {2: {}, 4: {}}  # by the number of ranks
REPLICATED = Replicate()


def on_ranks(count):
    return lambda check: CHECKS[count].setdefault(check.__name__, check)


def formulas():
    return et.build(LIBRARIES / "sharded.op", cuda=et.gpu_count() > 0)


def randn(mesh, *shape):
    return torch.randn(shape, dtype=torch.float64).to(mesh.device_type).requires_grad_()


def distribute(mesh, tensor, *placements):
    """Every rank has the whole tensor already. A partial sum gets unequal shares."""
    whole = tensor.detach().clone()
    if placements == (Partial(),):
        share = whole * [0.25, 0.75][mesh.get_local_rank()]
        result = DTensor.from_local(share, mesh, placements)
    else:
        result = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    return result.requires_grad_(tensor.requires_grad)


def gathered(values):
    return tree_map_only(DTensor, DTensor.full_tensor, values)


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def results_and_gradients(function, arguments):
    results = tensors_in(function(*arguments))
    leaves = [each for each in tensors_in(arguments) if each.requires_grad]
    tracked = [y for y in results if y.requires_grad]
    incoming = [y.detach() + 1 for y in tracked]
    return results, torch.autograd.grad(tracked, leaves, incoming) if tracked else ()


def assert_alike(mesh, function, arguments, *placements):
    """`placements` has one for each tensor, or a pair for a mesh of two dims."""
    rest = iter(each if isinstance(each, tuple) else (each,) for each in placements)
    sharded = tree_map_only(torch.Tensor, lambda x: distribute(mesh, x, *next(rest)), arguments)
    got, want = (results_and_gradients(function, each) for each in (sharded, arguments))
    assert_close(gathered(got), want, msg=lambda text: f"{placements}: {text}")
    return got


def placements_of(values):
    return [y.placements[0] if len(y.placements) == 1 else y.placements for y in tensors_in(values)]


def each_dim_of_each_input(arguments):
    tensors = tensors_in(arguments)
    for k, tensor in enumerate(tensors):
        for placement in [*map(Shard, range(tensor.ndim)), *[Partial()] * tensor.requires_grad]:
            yield [placement if i == k else REPLICATED for i in range(len(tensors))]


@on_ranks(2)
def every_built_in_op_gives_the_whole_results_and_gradients(mesh):
    for label in SMALL_CALLS:
        op, arguments = small_call(label, mesh.device_type)
        for placements in each_dim_of_each_input(arguments):
            assert_alike(mesh, op, arguments, *placements)


@on_ranks(2)
def so_does_a_hand_written_op_with_independent_rows(mesh):
    mesh = distributed.init_device_mesh("cpu", (2,))  # it has no GPU kernel
    lib = et.build(LIBRARIES / "samplewise.c", cuda=False)
    for case in samplewise.CASES:
        name, inputs = samplewise.inputs_of(case)
        inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
        for placements in each_dim_of_each_input(inputs):
            assert_alike(mesh, getattr(lib, name), inputs, *placements)
    got = assert_alike(mesh, lib.norm, [randn(mesh, 4, 3), randn(mesh, 3)], Shard(0), REPLICATED)
    assert placements_of(got) == [Shard(0), Shard(0), Partial()]


@on_ranks(2)
def formulas_do_for_every_mix_of_placements(mesh):
    lib, some = formulas(), [REPLICATED, Partial(), Shard(0)]
    x, weight, gain = randn(mesh, 3, 2, 5), randn(mesh, 5), randn(mesh)
    for of_x, of_weight in product([*some, Shard(1), Shard(2)], some):
        assert_alike(mesh, lib.norm, [x, weight], of_x, of_weight)
        assert_alike(mesh, lib.biased, [x, weight, gain], of_x, of_weight, REPLICATED)
        assert_alike(mesh, lib.gated, [x, weight], of_x, of_weight)


@on_ranks(2)
def independent_dims_stay_sharded_with_no_communication(mesh):
    lib = formulas()
    x, weight, gain = randn(mesh, 3, 4, 5), randn(mesh, 5), randn(mesh)
    by_channel = partial(ops.prelu, mode="channel")
    for function, arguments, placements, of_gradients in [
        (lib.norm, [x, weight], [Shard(1), REPLICATED], [Shard(1), Partial()]),
        (
            lib.biased,
            [x, weight, gain],
            [Shard(2), Shard(0), REPLICATED],
            [Shard(2), Shard(0), Partial()],
        ),
        (lib.gated, [x, weight], [Shard(2), Shard(0)], [Shard(2), Shard(0)]),
        (ops.elementwise_mul, [x, 2.5], [Shard(0)], [Shard(0)]),
        (by_channel, [x, randn(mesh, 4)], [Shard(1), Shard(0)], [Shard(1), Shard(0)]),
        (by_channel, [x, randn(mesh, 4)], [Shard(2), REPLICATED], [Shard(2), Partial()]),
    ]:
        results, gradients = assert_alike(mesh, function, arguments, *placements)
        assert set(placements_of(results)) == {placements[0]}
        assert placements_of(gradients) == of_gradients, placements_of(gradients)
        rest = iter(placements)
        sharded = tree_map_only(
            torch.Tensor, lambda t, r=rest: distribute(mesh, t, next(r)), arguments
        )
        with CommDebugMode() as communication:
            results_and_gradients(function, sharded)
        assert communication.get_total_counts() == 0


@on_ranks(2)
def other_dims_are_gathered(mesh):
    lib, x = formulas(), randn(mesh, 4, 6)
    seed = torch.tensor(7, device=mesh.device_type)
    for function, arguments, placements in [
        (lib.norm, [x, randn(mesh, 6)], [Shard(1), Shard(0)]),
        (lib.over_width, [x], [Shard(1)]),
        (lib.ramp, [x], [Shard(1)]),
        (lib.less_first, [x], [Shard(1)]),
        (lib.noisy, [x, seed], [Shard(0), REPLICATED]),
    ]:
        results, _ = assert_alike(mesh, function, arguments, *placements)
        assert placements_of(results) == [REPLICATED]


@on_ranks(2)
def a_transposed_result_can_be_viewed_as_its_strides_say(mesh):
    x = randn(mesh, 4, 2, 3)
    for placement in Shard(1), REPLICATED, Partial():
        y = ops.elementwise_add(distribute(mesh, x, Shard(0)).mT, distribute(mesh, x, placement).mT)
        assert_close(y.mT.view(4, 6).full_tensor(), 2 * x.view(4, 6))


@on_ranks(2)
def an_unused_output_and_an_unread_input_need_no_tensor(mesh):
    lib, arguments = formulas(), [randn(mesh, 5, 3), randn(mesh, 3)]
    assert_alike(mesh, lambda *both: lib.gated(*both)[1], arguments, Shard(0), REPLICATED)
    _, gradients = assert_alike(mesh, ops.elementwise_sub, arguments, Shard(0), REPLICATED)
    assert placements_of(gradients) == [Shard(0), Partial()]


@on_ranks(2)
def writes_land_in_the_shards(mesh):
    lib, kinds = formulas(), [REPLICATED, Partial(), Shard(0), Shard(1)]
    p, g = randn(mesh, 3, 5).detach(), randn(mesh, 3, 5).detach()
    for of_p, of_g in product(kinds, kinds):
        written = distribute(mesh, p, of_p)
        lib.descend(written, distribute(mesh, g, of_g), 0.5)
        lib.centre(written)
        want = p - 0.5 * g
        assert written.placements == (of_p,)
        assert_close(written.full_tensor(), want - want.mean(1, keepdim=True))
    out = distribute(mesh, p, Shard(1))
    ops.elementwise_add(distribute(mesh, g, Shard(0)), 1, out=out)
    assert_close(out.full_tensor(), g + 1)

    y = distribute(mesh, randn(mesh, 3, 5), Shard(0)) * out
    lib.descend(out, out.clone(), 1)
    with refused(RuntimeError, "modified by an inplace operation"):
        y.sum().backward()


@on_ranks(2)
def a_size_that_depends_on_the_data_is_replicated(mesh):
    shipped = build_shipped()
    x = torch.tensor([1.0, -2, 3, 4, -5, 6], device=mesh.device_type)
    assert_alike(mesh, shipped.positives, [x], Shard(0))
    assert_alike(mesh, shipped.chunk, [x, 3], Shard(0))
    out = [None, False, None]
    first, skipped, last = shipped.chunk(distribute(mesh, x, Shard(0)), 3, out=out)
    assert skipped is None
    assert_close(gathered([first, last]), [x[:2], x[4:]])


@on_ranks(2)
def mistakes_are_refused_on_every_rank(mesh):
    lib, x, weight = formulas(), randn(mesh, 4, 6), randn(mesh, 6).detach()
    sharded = distribute(mesh, x, Shard(0))
    with refused(TypeError, "x is a DTensor, but weight is a plain tensor", "distribute_tensor"):
        lib.norm(sharded, weight)
    with refused(ValueError, "norm", "weight", "[5]"):
        lib.norm(sharded, distribute(mesh, weight[:5], REPLICATED))
    alone = distributed.DeviceMesh(mesh.device_type, [0])
    with refused(ValueError, "weight and x are on different meshes"):
        lib.norm(sharded, distribute(alone, weight, REPLICATED))
    with implicit_replication():
        assert_close(lib.norm(sharded, weight).full_tensor(), lib.norm(x, weight))
    y = lib.norm(distribute(alone, x, Shard(0)), distribute(alone, weight, REPLICATED))
    assert y.shape == x.shape
    assert y.to_local().numel() == (x.numel() if distributed.get_rank() == 0 else 0)


@on_ranks(2)
def it_compiles(mesh):
    lib = formulas()

    def layer(x, weight):
        return ops.elementwise_mul(lib.norm(x, weight), 0.5)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got = assert_alike(mesh, compiled, [randn(mesh, 4, 6), randn(mesh, 6)], Shard(0), REPLICATED)
    assert placements_of(got[0]) == [Shard(0)]

    step = torch.compile(lambda *given: lib.descend(*given), fullgraph=True, backend="aot_eager")
    p, g = randn(mesh, 4, 6).detach(), randn(mesh, 4, 6).detach()
    written = distribute(mesh, p, Shard(0))
    for rate in 0.5, 0.25, 2.0:
        step(written, distribute(mesh, g, Shard(1)), rate)
    assert_close(written.full_tensor(), p - 2.75 * g)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.rand(width)), formulas().norm

    def forward(self, x):
        return self.function(x, self.weight)


class Block(nn.Module):
    """A transformer's feed-forward block."""

    def __init__(self):
        super().__init__()
        self.norm, self.activate = Norm(8), PReLU()
        self.up, self.gate, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.gated = formulas().gated

    def forward(self, x):
        hidden = self.norm(x)
        hidden, _ = self.gated(self.up(hidden), self.gate(hidden))
        return self.down(self.activate(hidden))


def parallelize(block, mesh):
    """Tensor parallelism in the middle, and sequence parallelism at both ends."""
    wide = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    plan = {"norm": SequenceParallel(), "up": wide, "gate": wide}
    plan["down"] = RowwiseParallel(output_layouts=Shard(1))
    distributed.tensor.distribute_module(block.activate, mesh)
    return parallelize_module(block, mesh, plan)


def assert_trains_alike(whole, sharded, batch, part_of, share=1):
    """Each rank's loss is of its part of the batch. `share` undoes an average over ranks."""
    descend = formulas().descend
    for _ in range(3):
        whole(batch).square().sum().backward()
        (sharded(part_of(batch)).square().sum() * share).backward()
        for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
            assert_close(ours.grad.full_tensor(), theirs.grad)
            with torch.no_grad():
                for weight in ours, theirs:
                    descend(weight, weight.grad, 0.01)
                    weight.grad = None
    assert_close(gathered(sharded.state_dict()), whole.state_dict())


@on_ranks(2)
def a_tensor_and_sequence_parallel_layer_trains_as_on_one_process(mesh):
    whole, batch = Block().to(mesh.device_type, torch.float64), randn(mesh, 3, 4, 8).detach()
    sharded = parallelize(copy.deepcopy(whole), mesh)
    assert_trains_alike(whole, sharded, batch, lambda x: x.chunk(2, 1)[mesh.get_local_rank()])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = EmbLayerNorm([11], 8), Block()

    def forward(self, ids):
        return self.block(self.embed(ids))


@on_ranks(2)
def fsdp2_trains_as_on_one_process(mesh):
    whole = Model().to(mesh.device_type, torch.float64)
    sharded, ids = copy.deepcopy(whole), torch.randint(11, (4, 3)).to(mesh.device_type)
    for layer in sharded.embed, sharded.block, sharded:
        fully_shard(layer, mesh=mesh)
    assert_trains_alike(whole, sharded, ids, lambda x: x.chunk(2)[mesh.get_local_rank()], share=2)


@on_ranks(4)
def each_dim_of_a_mesh_is_planned_alone(mesh):
    lib, kinds = formulas(), [REPLICATED, Shard(0), Shard(1)]
    x, bias, gain = randn(mesh, 5, 3), randn(mesh, 3), randn(mesh)
    for placements in product(kinds, kinds):
        results, _ = assert_alike(
            mesh, lib.biased, [x, bias, gain], placements, *[(REPLICATED,) * 2] * 2
        )
        assert placements_of(results) == [placements], placements_of(results)
        assert_alike(mesh, lib.norm, [x, bias], placements, (Shard(0), REPLICATED))


@on_ranks(4)
def fsdp2_over_tensor_parallelism_trains_as_on_one_process(mesh):
    whole, batch = Block().to(mesh.device_type, torch.float64), randn(mesh, 2, 4, 8).detach()
    sharded = fully_shard(parallelize(copy.deepcopy(whole), mesh["model"]), mesh=mesh["data"])
    data, model = mesh.get_coordinate()
    assert_trains_alike(whole, sharded, batch, lambda x: x.chunk(2)[data].chunk(2, 1)[model], 2)
    interleaved = sharded.up.weight.detach()
    with CommDebugMode() as communication:
        formulas().descend(interleaved, interleaved.clone(), 1)
    assert communication.get_total_counts() == 0
    assert not interleaved.full_tensor().any()


def main(device, folder):
    if device == "cuda":
        # NCCL lets ranks share a GPU only if it takes them for separate machines.
        os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}
        os.environ |= {"NCCL_NET": "Socket", "LOCAL_RANK": "0"}
        torch.cuda.set_device(0)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(seconds=120))
    count, endings = distributed.get_world_size(), {}
    names = ("data", "model")[: count // 2]
    mesh = distributed.init_device_mesh(device, (2,) * len(names), mesh_dim_names=names)
    for name, check in CHECKS[count].items():
        torch.manual_seed(0)
        try:
            check(mesh)
            endings[name] = "passed"
        except BaseException:  # pytest's own failures are not an Exception
            endings[name] = traceback.format_exc()
    Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(endings))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
