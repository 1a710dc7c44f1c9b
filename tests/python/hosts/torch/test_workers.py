"""Ops in the workers of a DataLoader."""

import ext_tensor as et
import ext_tensor.torch  # which sends each op with its library
import pytest
import torch
from ext_tensor import ops
from torch.testing import assert_close
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow


class Samples(torch.utils.data.Dataset):
    """Holds ops, so that a spawned worker has to unpickle them."""

    SIZE = 1 << 20  # enough for an op to use its threads

    def __init__(self, library):
        self.add, self.two_parts, self.grow = ops.elementwise_add, library.two_parts, library.grow

    def __len__(self):
        return 3

    def __getitem__(self, index):
        x = self.add(torch.zeros(self.SIZE, dtype=torch.float64), index)[-4:]
        return self.two_parts(x)[1], self.grow(x, -x)[1]


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_ops_run_in_a_loaders_workers_after_the_parent_used_threads(start_method, trainable):
    et.set_num_threads(2)
    samples = Samples(trainable)
    wanted = [list(samples[index]) for index in range(len(samples))]
    loader = DataLoader(
        samples, batch_size=None, num_workers=1, multiprocessing_context=start_method, timeout=120
    )
    assert_close(list(loader), wanted, rtol=0, atol=0)
    assert wanted[2][1].tolist() == [4.0] * 4
