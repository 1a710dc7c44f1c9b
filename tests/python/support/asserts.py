"""Compares results with what they should be, and checks that a call is refused."""

import contextlib

import ext_tensor as et
import numpy as np
import pytest
import torch

from support.tensors import dtype_of, on_cpu, values_of


def _assert_all(right, got, want, note):
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        wrong = f"{np.count_nonzero(~right)} of {right.size} values are wrong"
        pytest.fail(f"{wrong}; at {at} is {got[at]!r}, not {want[at]!r} {note}")


def _comparable(got, want, dtype):
    got = on_cpu(got)
    assert dtype is None or dtype_of(got) == dtype
    got = values_of(got)
    want = values_of(want) if isinstance(want, torch.Tensor) else np.asarray(want)
    assert got.shape == want.shape
    return got, want


def assert_same(got, want, dtype=None, *, signed_zeros=True, note=""):
    """Equal in shape and in every bit, but for the sign and payload of a NaN."""
    got, want = _comparable(got, want, dtype)
    parts = [(got.real, want.real), (got.imag, want.imag)] if got.dtype.kind == "c" else None
    for a, b in parts or [(got, want)]:
        right = a == b
        if a.dtype.kind == "f":
            if signed_zeros:
                right &= np.signbit(a) == np.signbit(b)
            right |= np.isnan(a) & np.isnan(b)
        _assert_all(right, got, want, note)


@np.errstate(invalid="ignore", over="ignore")
def assert_within(got, want, bound, dtype=None, *, note=""):
    got, want = _comparable(got, want, dtype)
    near = np.isfinite(want) & (np.abs(got - want) <= bound)
    _assert_all(near | (got == want) | (np.isnan(got) & np.isnan(want)), got, want, note)


@contextlib.contextmanager
def refused(error, *words):
    """The block, or on a GPU the synchronize after it, raises an error with each of the words."""
    with pytest.raises(error) as caught:
        yield
        et.synchronize()
    for word in words:
        assert word in str(caught.value)
