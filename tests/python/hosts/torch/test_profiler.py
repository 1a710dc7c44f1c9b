"""Ops show in PyTorch's profiler, whichever way a call goes."""

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from support.tensors import offsets_of
from torch.profiler import ProfilerActivity, profile, record_function


def events_of(function, activities=(ProfilerActivity.CPU,)):
    with profile(activities=activities, record_shapes=True) as profiler:
        function()
    return profiler.events()


def ours_among(events):
    return [event for event in events if event.name.startswith("ext_tensor::")]


def test_a_plain_call_shows_once_with_its_shapes(device):
    x, alpha = torch.randn(2, 3, device=device), torch.ones(1, device=device)
    ops.prelu(x, alpha)
    (event,) = ours_among(events_of(lambda: ops.prelu(x, alpha)))
    assert event.name == "ext_tensor::prelu"
    assert event.input_shapes[:2] == [[2, 3], [1]]


def test_a_backward_shows_as_the_gradient_op(device):
    x = torch.randn(5, 3, device=device, requires_grad=True)
    lists = [x, x], [offsets_of([2, 3], device=device)] * 2

    def step():
        ops.sequence_pool_concat(*lists, ["max", "sum"]).sum().backward()

    step()
    names = [event.name for event in ours_among(events_of(step))]
    assert names == ["ext_tensor::sequence_pool_concat", "ext_tensor::sequence_pool_concat_grad"]


def test_a_call_through_the_dispatcher_has_the_same_name():
    x = torch.ones(3, device="meta")
    assert ours_among(events_of(lambda: ops.cast(x, "int8")))[0].name == "ext_tensor::cast"


def test_a_call_that_fails_ends_its_event_and_keeps_its_error():
    def calls():
        with refused(ValueError, "elementwise_add", "broadcast"):
            ops.elementwise_add(torch.ones(2), np.ones(3, np.float32))
        with record_function("afterwards"):
            pass

    events = events_of(calls)
    assert len(ours_among(events)) == 1
    assert [event.cpu_parent for event in events if event.name == "afterwards"] == [None]


def test_with_no_profiler_nothing_is_asked_of_it(monkeypatch):
    x = torch.ones(2)
    ops.elementwise_add(x, x)
    monkeypatch.setattr("ext_tensor._torch.begin_event", None)
    assert ops.elementwise_add(x, x).tolist() == [2, 2]
    with refused(TypeError, "not callable"):
        events_of(lambda: ops.elementwise_add(x, x))


@pytest.mark.gpu
def test_a_kernel_s_time_goes_to_its_op():
    x = torch.randn(1 << 20, device="cuda")
    ops.elementwise_add(x, x)

    def call():
        ops.elementwise_add(x, x)
        torch.cuda.synchronize()

    (event,) = ours_among(events_of(call, [ProfilerActivity.CPU, ProfilerActivity.CUDA]))
    assert len(event.kernels) == 1
    assert event.device_time_total > 0
