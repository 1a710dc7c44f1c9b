"""A process forks, or ends, while it holds our objects and its threads are in our calls."""

import shutil

import pytest
from support.processes import run_interpreter, run_script
from support.tensors import PLACES

pytestmark = pytest.mark.slow

FORKS, EXITS = 6, 2


def test_a_forked_child_of_an_idle_or_busy_parent_works_and_exits(device, trainable, tmp_path):
    unloaded = shutil.copy(trainable.path, tmp_path)
    done = run_script(
        "reliability.busy",
        *("fork", PLACES[device], FORKS, trainable.path, unloaded),
        PYTHONWARNINGS="ignore::DeprecationWarning",  # of any fork beside threads, from 3.12
    )
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["0"] * FORKS, "")


def test_the_interpreter_exits_with_objects_alive_and_threads_in_mid_call(device, trainable):
    for _ in range(EXITS):
        done = run_script("reliability.busy", "leave", PLACES[device], trainable.path)
        assert (done.returncode, done.stdout, done.stderr) == (0, "leaving\n", "")


def test_the_interpreter_exits_with_tensors_shared_with_pytorch(device):
    code = f"""
import torch, ext_tensor as et
x = torch.ones(300, 8, device="{device}")
t = et.from_dlpack(x)
layer = et.bind(et.ops.prelu, alpha=x[0], mode="channel")
ours = torch.from_dlpack(t.cast("float16"))
graph = layer(x.clone().requires_grad_())
cycle = [t, layer, ours, graph, et.from_dlpack(ours), torch.from_dlpack(t), t.__dlpack__()]
cycle.append(cycle)
x.holder = t  # a cycle through a deleter, which the collector can't see
print(graph.sum().item())
"""
    done = run_interpreter(["-c", code])
    assert (done.returncode, done.stdout, done.stderr) == (0, "2400.0\n", "")
