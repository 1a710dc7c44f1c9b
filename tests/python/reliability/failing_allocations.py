"""Fails each of Python's allocations in turn, within each call of the extension.

As a script it takes the path of an op library. It names each call first, and lists what is wrong.
NumPy's deleter drops a reference to its array, so that array's count shows how often it has run.
From 3.12 on, CPython itself crashes if it can't allocate a function, so no call here defines one.
"""

import _testcapi
import faulthandler
import gc
import itertools
import operator
import sys
from functools import partial
from types import SimpleNamespace

import ext_tensor as et
import numpy as np
from ext_tensor import _core, ops
from support.catalogue import OP_NAMES, random_case
from support.random_cases import flat

UNREACHED = 20_000  # more allocations than any call makes
# The arithmetic for shape inference, with floats standing in for symbolic sizes.
ALGEBRA = SimpleNamespace(**vars(operator), larger=max, same=operator.eq, match=operator.eq)
watched = []  # whose reference counts must not change


def watch(item):
    watched.append(item)
    return item


class Legacy:
    """A producer from before `max_version`."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


def as_array(operand):
    return watch(np.array(np.broadcast_to(operand.stored, operand.shape), operand.dtype))


def op_calls():
    """Each op on both kinds of argument, with and without `out`."""
    for op in OP_NAMES:
        for seed in itertools.count():
            case = random_case(op, seed, 12)
            operands = [each for each in flat([*case.inputs.values(), case.outputs]) if each]
            known = all(hasattr(np, each.dtype) and len(each.shape) < 5 for each in operands)
            if known and all(flat(case.outputs)) and len(operands) < 12:
                break
        call = getattr(ops, op)
        out = case.out(lambda each: watch(np.zeros(each.shape, each.dtype)))
        tensors = case.arguments(lambda each: watch(et.from_dlpack(as_array(each))))
        yield f"{op} on NumPy", partial(call, **case.arguments(as_array))
        yield f"{op} on Tensors", partial(call, **tensors)
        yield f"{op} with out", partial(call, **tensors, out=out)


def other_calls(path):
    x, alpha = watch(np.arange(-600.0, 600).reshape(4, 300)), watch(np.full(300, 0.5))
    t, weight = watch(et.from_dlpack(x)), watch(et.from_dlpack(alpha))
    target, legacy = watch(et.empty((4, 300))), watch(Legacy(x))
    layer = et.bind(ops.prelu, alpha=alpha, mode="channel")
    lists = et.bind(ops.emb_layernorm, tables=[x, x], scale=alpha, bias=alpha)
    number, saved = et.bind(ops.elementwise_add, y=1000.5), watch(layer.to_bytes())
    handle, op = watch(layer._handle), watch(layer._declaration.handle)
    pool = et.bind(ops.sequence_pool)._declaration.handle
    rows, offsets = ("float32", -1, (9.0, 300), (0, 0)), ("int64", -1, (4.0,), (0,))
    forms = watch((rows, offsets, "sum", 0.0))
    backwards = watch(x[::-1])
    return {
        "empty": lambda: et.empty([300, 2], np.int8, "cpu").shape,
        "from_dlpack": lambda: et.from_dlpack(x),
        "from_dlpack of a legacy producer": lambda: et.from_dlpack(legacy),
        "from_dlpack of a capsule": lambda: et.from_dlpack(x.__dlpack__()),
        "from_dlpack of a Tensor": lambda: et.from_dlpack(et.from_dlpack(x)),
        "a legacy export": lambda: et.from_dlpack(et.from_dlpack(x).__dlpack__()),
        "an export": lambda: et.from_dlpack(et.from_dlpack(x).__dlpack__(max_version=(1, 0))),
        "an exported copy": lambda: et.from_dlpack(
            et.from_dlpack(backwards).__dlpack__(max_version=(1, 0))
        ),
        "an export's device": lambda: et.from_dlpack(t.__dlpack__(dl_device=t.__dlpack_device__())),
        "properties": lambda: (t.shape, t.strides, t.size, t.dtype, t.place, repr(t)),
        "reshape": lambda: et.from_dlpack(x).reshape([2, 600]),
        "cast": lambda: t.cast("float32"),
        "copy_to": lambda: t.copy_to("cpu"),
        "copy_from": lambda: (target.copy_from(x), target),
        "contiguous": lambda: et.from_dlpack(backwards).contiguous(),
        "settings": lambda: (et.set_num_threads(1), et.get_num_threads(), et.cpu_isa()),
        "waits": lambda: (et.gpu_count(), et.synchronize(), et.release_cached_memory()),
        "a number": lambda: ops.elementwise_add(t, 2**70),
        "a NumPy scalar": lambda: ops.elementwise_add(x, x[0, 0]),
        "a NumPy dtype": lambda: ops.cast(t, np.float32),
        "a legacy operand": lambda: ops.elementwise_add(legacy, t),
        "an unwanted output": lambda: ops.prelu_grad(x, weight, t, "channel", out=(False, None)),
        "a wrong shape": lambda: ops.elementwise_add(x, x.T),
        "a wrong kind": lambda: ops.sequence_pool_concat([x, "y"], [x, x], ["sum", "sum"]),
        "a wrong name": lambda: ops.prelu(x, beta=t),
        "a wrong size": lambda: t.reshape([2**70]),
        "a wrong import": lambda: et.from_dlpack(saved),
        "bind": lambda: _core.bound_save(_core.bind(op, {"alpha": alpha, "mode": "channel"})),
        "a bound call": lambda: layer(x),
        "a bound call on a Tensor": lambda: layer(t),
        "a bound op's move": lambda: _core.bound_describe(_core.bound_to(handle, "cpu")),
        "from_bytes": lambda: _core.bound_save(_core.bound_restore(saved, "cpu")),
        "bound arguments": lambda: (layer.arguments, lists.arguments, number.arguments),
        "bound dtypes": lambda: layer.dtypes,
        "infer": lambda: _core.infer(pool, forms, ALGEBRA),
        "load": lambda: _core.load_library(path),
    }.items()


def plain(result):
    """What can be compared with ==."""
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items() if key != "handle"}
    if isinstance(result, (list, tuple)):
        return [plain(each) for each in result]
    if isinstance(result, (et.Tensor, np.ndarray)):
        return type(result), result.shape, np.from_dlpack(result).tobytes()
    return result


def attempt(call, number):
    """What the call gives or raises when that allocation fails, and whether it got so far."""
    spare, reached = itertools.repeat(None, number + 1), False
    sys._getframe()  # CPython loses an exception if it can't make this frame's object for it
    gc.collect()  # which empties the free lists, or most tuples and dicts would need no allocation
    _testcapi.set_nomemory(number, number + 1)
    try:
        result = call()
    except MemoryError:  # of which NumPy has a subclass
        result = MemoryError
    except Exception as error:
        result = type(error)
    try:
        for _ in spare:
            object()
        reached = True
    except MemoryError:
        pass
    _testcapi.remove_mem_hooks()
    return plain(result), reached


def counts():
    gc.collect()
    return [sys.getrefcount(item) for item in watched]


def mistakes_of(call, is_wrong):
    """Also gives how many allocations the call makes."""
    want, mistakes = attempt(call, UNREACHED)[0], []
    before = counts()
    if isinstance(want, type) != is_wrong:
        mistakes.append(f"with memory to spare it gives {want!r:.200}")
    for number in itertools.count():
        got, reached = attempt(call, number)
        if got not in (want, MemoryError):
            mistakes.append(f"allocation {number} gives {got!r:.200}")
        if not reached:
            break
    if counts() != before:
        mistakes.append("a reference count has changed")
    return mistakes, number


def report_unraisable(unraisable):
    if unraisable.exc_type is not MemoryError:  # which closing a generator may meet
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    faulthandler.enable()
    sys.unraisablehook = report_unraisable
    calls, total = [*op_calls(), *other_calls(sys.argv[1])], 0
    gc.freeze()  # so that a collection takes no time
    for name, call in calls:
        print(name, flush=True)
        mistakes, count = mistakes_of(call, name.startswith("a wrong"))
        total += count
        for mistake in mistakes:
            print(f"{name}: {mistake}", file=sys.stderr)
    print(f"failed {total} allocations in {len(calls)} calls")
