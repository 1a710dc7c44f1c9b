"""DistributedDataParallel. The test starts this file under torchrun, as each rank's script."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from ext_tensor import ops
from ext_tensor.torch import EmbLayerNorm, PReLU, SequencePool
from support.processes import run_python, run_ranks
from torch import distributed, nn

pytestmark = pytest.mark.slow

RANKS = 2
STEPS = 3  # the buckets are rebuilt after the first
LENGTHS = [3, 0, 5, 1, 2, 7]  # of a batch's sentences, so the ranks get unequal numbers of words


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = EmbLayerNorm([11, 2], 6)
        self.embed.tables[0].padding_idx = 0
        self.prelu = PReLU(6)
        self.pool = SequencePool(["mean", "max"])
        self.weight = nn.Parameter(torch.randn(12))

    def forward(self, sentences):
        words = torch.cat(sentences)
        offsets = torch.tensor([0, *map(len, sentences)], device=words.device).cumsum(0)
        hidden = self.prelu(self.embed(words, words % 2))
        pooled = self.pool([hidden, hidden], [offsets, offsets])
        return ops.elementwise_mul(pooled, self.weight).sum(1).square().mean()


def model_on(device, seed):
    torch.manual_seed(seed)
    return Model().to(device, torch.float64)


def train(model, device, share):
    """Each step's gradients, from a share of every batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    data, gradients = torch.Generator().manual_seed(0), []
    for _ in range(STEPS):
        batch = torch.randint(11, (sum(LENGTHS),), generator=data).to(device).split(LENGTHS)
        optimizer.zero_grad()
        model(batch[share]).backward()
        gradients.append([weight.grad.to("cpu", copy=True) for weight in model.parameters()])
        optimizer.step()
    return gradients


def run_rank(device, folder):
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank = distributed.get_rank()
    model = nn.parallel.DistributedDataParallel(model_on(device, seed=rank))  # rank 0's weights win
    torch.save(train(model, device, slice(rank, None, RANKS)), Path(folder, f"{rank}.pt"))
    distributed.destroy_process_group()


def test_each_rank_gets_the_gradients_of_one_process_on_the_whole_batch(device, tmp_path):
    done = run_ranks(RANKS, __name__, device, tmp_path)
    assert done.returncode == 0, done.stderr
    wanted = train(model_on(device, seed=0), device, slice(None))
    for rank in range(RANKS):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), wanted)


def test_each_table_may_be_sharded_by_itself(device):
    code = f"""
import copy, torch
from ext_tensor.torch import EmbLayerNorm
from torch.distributed.fsdp import fully_shard
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
mesh = torch.distributed.init_device_mesh("{device}", (1,))
whole, ids = EmbLayerNorm([5, 3], 4, device="{device}"), torch.tensor([1, 2], device="{device}")
sharded = copy.deepcopy(whole)
for layer in *sharded.tables, sharded:
    fully_shard(layer, mesh=mesh)
for layer in whole, sharded:
    layer(ids, ids)[0, 0].backward()
torch.testing.assert_close(sharded.tables[0].weight.grad.to_local(), whole.tables[0].weight.grad)
torch.distributed.destroy_process_group()
print("alike")
"""
    assert run_python(code, GLOO_SOCKET_IFNAME="lo").endswith("alike")


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
