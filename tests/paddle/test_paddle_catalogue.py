"""The catalogue's small calls on Paddle's tensors, against the same calls on NumPy's arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.catalogue import SMALL_CALLS
from support.inputs import NumpyInputs, map_arrays
from support.random_cases import flat


@pytest.mark.parametrize("label", SMALL_CALLS)
def test_a_result_and_its_gradients_have_the_bits_of_plain_calls(paddle, label):
    call = SMALL_CALLS[label]
    arrays = map_arrays(np.ascontiguousarray, call.arguments(NumpyInputs()))
    tensors = map_arrays(lambda x: paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f"), arrays)
    got, want = call.op(*tensors), call.op(*arrays)
    assert_array_equal(got.numpy(), want, strict=True)
    if call.entry.differentiable:
        leaves = [x for x in flat(tensors) if paddle.is_tensor(x) and not x.stop_gradient]
        gradients = paddle.grad(got, leaves, got.detach())
        for ours, plain in zip(gradients, call.plain_gradients(arrays, want, want), strict=True):
            assert_array_equal(ours.numpy(), plain, strict=True)
