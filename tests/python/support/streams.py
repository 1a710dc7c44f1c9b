"""Delays work on a CUDA stream, so that a call which fails to wait for it reads stale values."""

import contextlib
import ctypes
import threading

import torch


def stall():
    """Keeps the current stream busy until the CPU has queued all that follows."""
    torch.cuda._sleep(400_000_000)


@contextlib.contextmanager
def never_waiting_for(stream):
    """Fails if the `with` block waits for the stream.

    The stream is made to wait for a flag in pinned memory, which is set only as the block ends, and
    then it stalls. A timer sets the flag after 30 seconds, so a block that waits does not hang.
    """
    torch.cuda._sleep(0)  # loads stall()'s kernel now, as loading may wait for every stream
    flag = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    timer = threading.Timer(30, flag.fill_, [1])
    handles = map(ctypes.c_void_p, (stream.cuda_stream, flag.data_ptr()))
    assert ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(*handles, 1, 0) == 0  # for flag >= 1
    passed = stream.record_event()
    timer.start()
    try:
        with torch.cuda.stream(stream):
            stall()
        yield
        assert not passed.query(), "it waited for the stream"
    finally:
        timer.cancel()
        flag.fill_(1)
        passed.synchronize()  # the GPU reads the flag until then


def overwrite(targets, sources):
    """Copies each tensor of one list of arguments into its counterpart in another."""
    flat = torch.utils._pytree.tree_leaves
    with torch.no_grad():
        for target, source in zip(flat(targets), flat(sources), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)
