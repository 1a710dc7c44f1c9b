"""The child process of test_fork_and_exit.py. It forks or exits while its threads are in our calls.

It imports no PyTorch, so that it starts quickly.
"""

import os
import signal
import sys
import threading
from contextlib import suppress

import ext_tensor as et
import numpy as np
from ext_tensor import ops

VALUES = np.arange(-100_000.0, 100_000).reshape(-1, 8)  # enough for several threads, and no GIL
SLOPES = np.full(8, 0.5)


def on(place, array):
    return et.from_dlpack(array).copy_to(place)


def layer_on(place):
    return et.bind(ops.prelu, alpha=on(place, SLOPES), mode="channel")


def keep_busy(place, layer, library):
    """Starts daemon threads that stay in the library, and returns once each has made a call."""
    x, zeros = on(place, VALUES), np.zeros(VALUES.shape, np.int64)

    def fail():
        with suppress(ValueError):
            ops.elementwise_div(zeros, zeros)

    jobs = [
        lambda: ops.elementwise_pow(x, x),
        lambda: ops.elementwise_add(VALUES, VALUES),
        lambda: np.from_dlpack(layer(x).copy_to("cpu")),
        lambda: et.Bound.from_bytes(layer.to_bytes(), place),
        lambda: (et.load(library), et.from_dlpack(x.cast("int8").__dlpack__()), et.synchronize()),
        fail,
    ]
    started = threading.Barrier(len(jobs) + 1, timeout=60)

    def repeat(job):
        job()
        started.wait()
        while True:
            job()

    for job in jobs:
        threading.Thread(target=repeat, args=(job,), daemon=True).start()
    started.wait()


def use_the_cpu(inherited, layer, library):
    want, zeros = np.where(VALUES > 0, VALUES, VALUES / 2), np.zeros(VALUES.shape, np.int64)
    assert np.array_equal(np.from_dlpack(ops.elementwise_add(inherited, 1)), VALUES + 1)
    assert np.array_equal(np.from_dlpack(inherited.cast("int32")), VALUES)
    assert np.array_equal(layer(VALUES), want)
    assert np.array_equal(et.Bound.from_bytes(layer_on("cpu").to_bytes())(VALUES), want)
    assert np.array_equal(et.load(library).two_parts(SLOPES), np.split(SLOPES, 2))
    with suppress(ValueError):
        ops.elementwise_div(zeros, zeros)
        raise AssertionError("a division by zero was not refused")
    et.synchronize()
    et.release_cached_memory()


def fork(place, forks, library, unloaded_library):
    """Prints how each child ends: the first of an idle parent, and the rest of a busy one."""
    et.set_num_threads(2)
    inherited, layer, busy_layer = on("cpu", VALUES), layer_on("cpu"), layer_on(place)
    held = busy_layer(on(place, VALUES))
    for number in range(int(forks)):
        if number == 1:
            keep_busy(place, busy_layer, library)
        child = os.fork()
        if child == 0:
            signal.alarm(60)  # which ends a deadlock
            use_the_cpu(inherited, layer, unloaded_library)
            del held
            sys.exit()  # by way of the interpreter's own end, which frees what was inherited
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def leave(place, library):
    """Gives one of each object that may be alive at exit, and leaves threads in mid-call."""
    et.set_num_threads(2)
    x, layer = on(place, VALUES), layer_on(place)
    alive = [x, layer, layer(x), layer.arguments, et.load(library), et.from_dlpack(VALUES)]
    alive += [x.__dlpack__(), x.__dlpack__(max_version=(1, 0)), et.from_dlpack(x.__dlpack__())]
    alive += [np.from_dlpack(x.copy_to("cpu")), et.from_dlpack(np.from_dlpack(alive[5])), alive]
    keep_busy(place, layer, library)
    print("leaving")
    return alive


if __name__ == "__main__":
    alive = {"fork": fork, "leave": leave}[sys.argv[1]](*sys.argv[2:])
