"""Importing and exporting DLPack capsules: what they say, and how long their memory lives."""

import gc
import sys
import weakref

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import capsules
from support.asserts import assert_same, refused
from support.capsules import Producer
from support.processes import run_python
from support.reference import DTYPES
from support.tensors import PLACES

VERSIONED = {"max_version": (1, 0)}
both_forms = pytest.mark.parametrize("legacy", [False, True], ids=["versioned", "legacy"])

DATA = np.arange(12, dtype=np.float32)
ADDRESS = DATA.ctypes.data


def export(x, legacy):
    return x.__dlpack__() if legacy else x.__dlpack__(**VERSIONED)


def test_a_round_trip_shares_memory_and_keeps_strides(device):
    x = torch.arange(12.0, device=device).reshape(3, 4).t()
    t = et.from_dlpack(x)
    assert (t.place, t.dtype, t.size) == (PLACES[device], "float32", 12)
    assert (t.shape, t.strides) == ((4, 3), (1, 4))
    assert t.__dlpack_device__() == ({"cpu": capsules.CPU, "cuda": capsules.CUDA}[device], 0)
    back = torch.from_dlpack(t)
    assert (back.data_ptr(), back.stride()) == (x.data_ptr(), x.stride())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_makes_the_round_trip(dtype):
    x = torch.empty(3, dtype=getattr(torch, dtype))
    t = et.from_dlpack(x)
    assert (t.dtype, torch.from_dlpack(t).dtype) == (dtype, x.dtype)


@both_forms
def test_a_capsule_is_taken_only_once(legacy):
    capsule = export(DATA, legacy)
    name = capsules.name_of(capsule)
    assert_same(et.from_dlpack(capsule), DATA)
    assert capsules.name_of(capsule) == b"used_" + name
    with refused(BufferError, "used already"):
        et.from_dlpack(capsule)


def test_what_is_not_a_tensor_is_refused():
    with refused(TypeError, "list", "__dlpack__"):
        et.from_dlpack([1.0, 2.0])
    other = Producer(ADDRESS, (12,))
    other.name = b"something_else"
    with refused(BufferError, "something_else"):
        et.from_dlpack(other.__dlpack__())
    assert other.deletions == 0


def test_the_versioned_form_is_asked_for_first():
    requests = []

    class Recording:
        __dlpack_device__ = DATA.__dlpack_device__

        def __dlpack__(self, **options):
            requests.append(options)
            return DATA.__dlpack__(**options)

    et.from_dlpack(Recording())
    assert [request["max_version"][0] for request in requests] == [1]


def test_a_producer_that_predates_max_version_works():
    class Old:
        __dlpack_device__ = DATA.__dlpack_device__

        def __dlpack__(self, stream=None):
            return DATA.__dlpack__()

    assert_same(et.from_dlpack(Old()), DATA)
    assert_same(ops.elementwise_add(Old(), 1), DATA + 1)


def test_an_error_from_the_producer_comes_through():
    class Failing:
        __dlpack_device__ = DATA.__dlpack_device__

        def __dlpack__(self, **_):
            raise BufferError("the buffer is locked")

    with refused(BufferError, "locked"):
        ops.elementwise_add(DATA, Failing())


@both_forms
@pytest.mark.parametrize(
    ("fields", "want"),
    [
        pytest.param({"shape": (3, 4)}, DATA.reshape(3, 4), id="null-strides"),
        pytest.param({"shape": (3,), "byte_offset": 8}, [2, 3, 4], id="byte-offset"),
        pytest.param({"shape": (2,), "strides": (-2,), "byte_offset": 12}, [3, 1], id="negative"),
        pytest.param({"shape": (2, 2), "strides": (0, 1)}, [[0, 1], [0, 1]], id="zero-stride"),
        pytest.param({"shape": None}, 0, id="rank-0-with-null-shape"),
        pytest.param({"shape": (0, 2), "data": None}, np.ones((0, 2)), id="empty-with-null-data"),
        pytest.param({"shape": (2,), "deleter": False}, [0, 1], id="null-deleter"),
        pytest.param({"shape": (2,), "device_type": capsules.CUDA_HOST}, [0, 1], id="pinned"),
    ],
)
def test_all_that_dlpack_allows_is_taken(fields, want, legacy):
    producer = Producer(**{"data": ADDRESS} | fields, legacy=legacy)
    assert_same(et.from_dlpack(producer.__dlpack__()).cast("float64"), want)
    assert producer.deletions == fields.get("deleter", 1)


@both_forms
@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"device_type": 4}, "device type 4"),
        ({"lanes": 4}, "4 lanes"),
        ({"code": 99}, "99"),
        ({"bits": 24}, "24 bits"),
        ({"ndim": -1}, "-1"),
        ({"shape": (1,) * 33}, "33"),
        ({"shape": None, "ndim": 2}, "NULL"),
        ({"shape": (3, -4)}, "-4"),
        ({"shape": (2**40, 2**40)}, "overflow"),
        ({"strides": (2**62, 1)}, "overflow"),
        ({"byte_offset": 2**64 - 4}, "overflow"),
        ({"data": None}, "NULL"),
    ],
    ids=str,
)
def test_a_bad_capsule_is_refused_and_deleted_once(fields, word, legacy):
    producer = Producer(**{"data": ADDRESS, "shape": (3, 4)} | fields, legacy=legacy)
    with refused(BufferError, "from_dlpack", word):
        et.from_dlpack(producer.__dlpack__())
    assert producer.deletions == 1


def test_an_op_names_the_argument_with_the_bad_capsule_and_gives_all_back():
    good, bad = Producer(ADDRESS, (12,)), Producer(ADDRESS, (12,), lanes=2)
    with refused(BufferError, "prelu", "alpha", "2 lanes"):
        ops.prelu(good, bad)
    assert good.was_given_back()
    assert bad.was_given_back()


def test_of_an_unknown_major_version_only_the_deleter_is_used():
    producer = Producer(ADDRESS, None, ndim=5)
    producer.managed.major = 2
    with refused(BufferError, "version is 2"):
        et.from_dlpack(producer)
    assert producer.deletions == 1


def test_a_later_minor_version_is_taken():
    producer = Producer(ADDRESS, (12,))
    producer.managed.minor = 99
    assert_same(et.from_dlpack(producer), DATA)


def test_the_shape_and_strides_are_copied_on_import():
    producer = Producer(ADDRESS, (3, 4), (4, 1), deleter=False)
    t = et.from_dlpack(producer)
    producer.managed.tensor.shape[0] = producer.managed.tensor.strides[0] = 1
    assert (t.shape, t.strides) == ((3, 4), (4, 1))


@both_forms
def test_the_deleter_runs_once_after_the_last_view_and_export(legacy):
    producer = Producer(ADDRESS, (12,), legacy=legacy)
    t = et.from_dlpack(producer)
    holders = [t, t.reshape((3, 4)), export(t, legacy), np.from_dlpack(t)]
    del t
    while holders:
        assert producer.deletions == 0
        holders.pop(0)
    assert producer.deletions == 1


def test_the_source_lives_exactly_as_long_as_the_tensor():
    source = np.ones(4)
    watch, t = weakref.ref(source), et.from_dlpack(source)
    del source
    gc.collect()
    assert watch() is not None
    del t
    assert watch() is None


def test_an_export_outlives_its_tensor(device):
    ones = torch.ones(100_000, device=device)
    kept = torch.from_dlpack(et.from_dlpack(ones).cast("int32"))
    for _ in range(3):
        et.from_dlpack(ones * 7).cast("int32")
    assert_same(kept, np.ones(100_000), "int32")


def test_tensors_and_exports_may_be_alive_at_exit():
    code = """
import ext_tensor as et, numpy as np
t = et.from_dlpack(np.ones(3))
cycle = [t, t.__dlpack__(), np.from_dlpack(t), et.from_dlpack(t)]
cycle.append(cycle)
print(t.size)
"""
    assert run_python(code) == "3"


def test_calls_keep_no_references_whether_they_succeed_or_fail():
    x, offsets, out = np.ones((4, 3)), np.array([0, 4]), np.ones((4, 3))
    y, t = torch.ones(4, 3, dtype=torch.float64), et.empty((4, 3), dtype="float64")
    xs, kinds = [x, y, t], ["sum"] * 3
    watched = [x, y, t, offsets, out, xs, kinds]
    before = [sys.getrefcount(item) for item in watched]
    for _ in range(20):
        ops.elementwise_add(y, t, out=out)
        ops.elementwise_add(x, x, out=y)
        ops.sequence_pool_concat(xs, [offsets] * 3, kinds)
        et.from_dlpack(x).__dlpack__()
        et.from_dlpack(y).__dlpack__(**VERSIONED)
        with refused(ValueError):
            ops.sequence_pool_concat(xs, [offsets] * 3, kinds, out=out)
        with refused(TypeError):
            ops.sequence_pool_concat(xs, [offsets, offsets, None], kinds)
    gc.collect()
    assert [sys.getrefcount(item) for item in watched] == before


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_result_has_no_other_owner(make):
    watch = weakref.ref(ops.elementwise_add(make(3), 1))
    assert watch() is None


def test_the_export_is_versioned_only_if_the_consumer_asks():
    t = et.empty((2, 3))
    assert capsules.name_of(t.__dlpack__()) == b"dltensor"
    assert capsules.name_of(t.__dlpack__(max_version=(0, 8))) == b"dltensor"
    capsule = t.__dlpack__(max_version=(7, 0))
    assert capsules.name_of(capsule) == b"dltensor_versioned"
    assert (capsules.contents(capsule).major, capsules.contents(capsule).flags) == (1, 0)


@both_forms
def test_an_export_always_has_strides(legacy):
    capsule = export(et.empty((2, 3), dtype="bfloat16"), legacy)
    tensor = capsules.contents(capsule).tensor
    assert tensor.strides
    assert (tensor.shape[:2], tensor.strides[:2]) == ([2, 3], [3, 1])
    assert (tensor.code, tensor.bits, tensor.lanes) == (capsules.type_code("bfloat16"), 16, 1)


def test_read_only_is_carried_in_and_out_and_a_legacy_export_refused():
    frozen = np.arange(4.0)
    frozen.flags.writeable = False
    t = et.from_dlpack(frozen)
    assert not np.from_dlpack(t).flags.writeable
    assert not np.from_dlpack(t.reshape((2, 2))).flags.writeable
    with refused(BufferError, "read-only"):
        t.__dlpack__()
    assert_same(et.from_dlpack(t.__dlpack__(copy=True)), frozen)


def test_copy_true_exports_a_copy_and_says_so():
    capsule = et.from_dlpack(DATA).__dlpack__(copy=True, **VERSIONED)
    assert capsules.contents(capsule).flags == capsules.IS_COPIED
    assert capsules.contents(capsule).tensor.data != ADDRESS
    assert_same(et.from_dlpack(capsule), DATA)


def test_negative_strides_are_exported_as_a_copy_unless_that_is_forbidden():
    t = et.from_dlpack(DATA[::-1])
    assert t.strides == (-1,)
    copy, view = np.from_dlpack(t), np.from_dlpack(t, copy=False)
    assert (copy.strides, np.shares_memory(copy, DATA)) == ((4,), False)
    assert (view.strides, np.shares_memory(view, DATA)) == ((-4,), True)
    assert copy.tolist() == view.tolist() == torch.from_dlpack(t).tolist() == DATA[::-1].tolist()


def test_no_write_to_that_copy_can_be_lost():
    t = et.from_dlpack(DATA.copy()[::-1])
    assert not np.from_dlpack(t).flags.writeable
    assert np.from_dlpack(t, copy=True).flags.writeable
    with refused(BufferError, "negative strides"):  # the older capsule can't say read-only
        t.__dlpack__()


def test_an_export_to_an_unknown_device_is_refused():
    with refused(BufferError):
        et.empty((2,)).__dlpack__(dl_device=(4, 0), **VERSIONED)


@pytest.mark.gpu
def test_dl_device_moves_the_data_unless_a_copy_is_forbidden():
    t = et.from_dlpack(DATA).copy_to("cuda:0")
    assert np.from_dlpack(t, device="cpu").tolist() == DATA.tolist()
    with refused(BufferError):
        t.__dlpack__(dl_device=(capsules.CPU, 0), copy=False, **VERSIONED)


@pytest.mark.gpu
def test_pinned_memory_is_exported_as_plain_cpu_memory():
    x = torch.arange(4.0).pin_memory()
    t = et.from_dlpack(x)
    assert (t.place, t.__dlpack_device__()) == ("cpu", (capsules.CPU, 0))
    assert torch.from_dlpack(t).data_ptr() == x.data_ptr()


def test_an_export_from_the_cpu_takes_no_stream():
    x = et.from_dlpack(DATA)
    assert_same(et.from_dlpack(x.__dlpack__(stream=-1)), x)
    with refused(ValueError, "stream is 1", "None or -1"):
        x.__dlpack__(stream=1)
    with refused(TypeError, "integer"):
        x.__dlpack__(stream="default")
