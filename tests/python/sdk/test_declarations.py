"""What each form of a declaration means to a Python caller, on the ops of libraries/probes.c."""

import contextlib
import gc
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ext_tensor as et
import numpy as np
import pytest
import torch
from support import capsules
from support.asserts import assert_same, refused
from support.tensors import dtype_of, on_cpu


def listed(x):
    return on_cpu(x).tolist()


# Inputs


def test_only_a_plain_input_is_copied_and_a_shape_input_has_no_data(probes, share_on_cpu):
    x = torch.zeros(2, 3)
    at = x.data_ptr()
    assert listed(probes.addresses(*[share_on_cpu(x)] * 3)) == [at, at, 0]
    plain, *others = listed(probes.addresses(*[share_on_cpu(x.t())] * 3))
    assert plain not in (0, at)
    assert others == [at, 0]


@pytest.mark.parametrize("absent", [(), (None, None, None), (None, [])])
def test_an_absent_input_is_null_and_its_dims_are_zero(probes, absent):
    assert listed(probes.presence(*absent)) == [0] * 6


def test_an_optional_input_that_is_given_is_seen_and_checked(probes, share_on_cpu):
    x, other = share_on_cpu(torch.zeros(5)), share_on_cpu(torch.zeros(1))
    assert listed(probes.presence(x, (x, x), other)) == [1, 5, 1, 1, 2, 1]
    assert type(probes.presence(written=x)) is type(x)
    with refused(TypeError, "one is float64, but must be int8 or float32"):
        probes.presence(np.zeros(1))
    with refused(TypeError, "presence: many[1]: expected a tensor"):
        probes.presence(many=[x, None])


def test_an_alternative_dtype_does_not_settle_the_variable_by_coming_first(probes):
    half, single = torch.zeros(2, dtype=torch.float16), torch.zeros(2)
    assert probes.scaled(single[0], half).dtype == torch.float16
    assert probes.scaled(single[0], single).dtype == torch.float32
    with refused(TypeError, "x is float32, but must be float16, since scale is float16"):
        probes.scaled(half[0], single)


@pytest.mark.parametrize("dtype", ["int32", "INT32", torch.int32, np.int32, np.dtype("int32")])
def test_an_attribute_gives_the_dtype_of_an_output(probes, share_on_cpu, dtype):
    x = share_on_cpu(torch.zeros(2, 3))
    assert dtype_of(probes.converted(x)) == "float16"
    assert_same(probes.converted(x, dtype), np.zeros((2, 3)), "int32")


def test_an_empty_batch_leaves_its_cofactor_to_a_later_input(probes):
    none = np.zeros(0)
    assert probes.flattened(np.zeros(2), np.zeros(6), np.zeros(3)).shape == (2, 3)
    assert probes.flattened(none, none, np.zeros(3)).shape == (0, 3)
    assert probes.flattened(none, none).shape == (0, 0)
    assert probes.flattened(none, none, table=np.zeros(4)).shape == (0, 0)
    with refused(ValueError, "x has shape [3], but must be [B * K], and B is 0 in ids"):
        probes.flattened(none, np.zeros(3))


# Inputs that are written in place


def test_a_write_in_place_raises_the_version_of_what_is_written_only(shipped):
    x, residual, weight, grad = (torch.ones(4) for _ in range(4))
    shipped.add_rms_norm(x, residual, weight)
    shipped.sgd_step([x], [grad], 1)
    assert [each._version for each in (x, residual, weight, grad)] == [2, 1, 0, 0]


def test_autograd_notices_a_write_to_what_it_saved(shipped):
    leaf, saved = torch.ones(4, requires_grad=True), torch.ones(2, 4)
    loss = (leaf * saved).sum()
    shipped.add_rms_norm(saved[0], torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_written_only_where_autograd_is_off(shipped, mode):
    param = torch.nn.Parameter(torch.ones(2))
    with refused(RuntimeError, "sgd_step: params[0]", "requires grad"):
        shipped.sgd_step([param], [torch.ones(2)], 1)
    with mode():
        made_within = torch.ones(2)
        shipped.sgd_step([param, made_within], [torch.ones(2)] * 2, 1)
    assert param.tolist() == made_within.tolist() == [0, 0]


@pytest.mark.parametrize("share", [np.asarray, et.from_dlpack])
def test_read_only_memory_is_not_written(shipped, share):
    x = np.ones(4, np.float32)
    x.flags.writeable = False
    with refused(BufferError, "add_rms_norm: residual is written in place, but is read-only"):
        shipped.add_rms_norm(np.ones(4, np.float32), share(x))


def test_a_copy_that_a_producer_made_is_not_written(shipped):
    copy, other = np.ones(4, np.float32), np.ones(4, np.float32)
    producer = capsules.Producer(copy.ctypes.data, [4], deleter=False)
    producer.managed.flags = 2  # DLPACK_FLAG_BITMASK_IS_COPIED
    shipped.sgd_step([other], [producer], 1)
    with refused(BufferError, "params[0] is written in place"):
        shipped.sgd_step([producer], [other], 1)


def test_a_view_whose_values_are_not_its_memory_is_not_written(shipped):
    rows, positions = torch.ones(1, 4), torch.tensor([0])
    with refused(ValueError, "key_cache is written in place, but overlaps itself"):
        shipped.kv_write(rows, rows, torch.ones(4).expand(2, 4), torch.ones(2, 4), positions)
    with refused(BufferError, "add_rms_norm: x", "negated"):
        shipped.add_rms_norm(torch._neg_view(torch.ones(4)), torch.ones(4))


def test_an_op_with_no_output_takes_no_out(shipped):
    with refused(TypeError, "add_rms_norm: no argument is named 'out'"):
        shipped.add_rms_norm(torch.ones(4), torch.ones(4), out=torch.ones(4))


# Outputs


@pytest.mark.parametrize(
    ("out", "want"),
    [
        (None, ([1], [[2], [3]], 3)),
        ((None, None, None), ([1], [[2], [3]], 3)),
        ((False, None, None), (None, [[2], [3]], 2)),
        ((None, False, None), ([1], [None, None], 1)),
        ((False, (False, None), None), (None, [None, [3]], 1)),
    ],
)
def test_none_asks_for_an_output_and_false_skips_it(probes, share_on_cpu, out, want):
    def shown(x):
        return None if x is None else listed(x)

    first, pair, wanted = probes.fill_wanted(share_on_cpu(torch.zeros(1)), out=out)
    assert (shown(first), [shown(each) for each in pair], shown(wanted)) == want


def test_given_outputs_are_returned_and_new_ones_take_after_the_input(probes):
    first, second = np.zeros(1, np.float32), torch.zeros(1)
    got = probes.fill_wanted(torch.zeros(1), out=(first, [None, second], None))
    assert got[0] is first
    assert got[1][1] is second
    assert (first.tolist(), second.tolist(), second._version) == ([1], [3], 1)
    assert type(got[1][0]) is type(got[2]) is torch.Tensor


def test_a_result_takes_after_out_when_there_is_no_input(probes):
    out = np.zeros(6, np.int64)
    assert probes.presence(out=out) is out
    assert type(probes.presence()) is et.Tensor


ONE = np.zeros(1, np.float32)


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (ONE, TypeError, "out must be a tuple of 3"),
        ((None, None), TypeError, "out must be a tuple of 3"),
        ((None, ONE, None), TypeError, "out[1]: pair is a list"),
        ((None, [None] * 3, None), TypeError, "of at most 2"),
        ((None, [None], None), ValueError, "out has 1 entries for pair, but the result has 2"),
        ((None, None, False), ValueError, "wanted is not optional"),
        ((True, None, None), TypeError, "out[0]: expected a tensor"),
        ((None, [None, np.zeros(1)], None), TypeError, "out for pair[1] is float64"),
        ((ONE, [None, ONE], None), ValueError, "out for pair[1] overlaps first"),
    ],
)
def test_an_out_of_the_wrong_form_is_explained(probes, out, error, words):
    with refused(error, "fill_wanted: ", words):
        probes.fill_wanted(ONE.copy(), out=out)


def test_a_gradient_has_the_shape_and_dtype_of_its_input(probes, share_on_cpu):
    xs = [share_on_cpu(torch.zeros(shape, dtype=torch.float64)) for shape in [(2, 3), (), (0,)]]
    xs_grad, bias_grad = probes.total_grad(xs, xs[1], share_on_cpu(torch.zeros(4)))
    for grad, x in zip(xs_grad, xs, strict=True):
        assert_same(grad, np.ones(x.shape), "float64")
    assert_same(bias_grad, [2] * 4, "float32")


def test_an_absent_input_has_no_gradient(probes):
    x = torch.zeros(())
    assert probes.total_grad([x, x], x, out=([False, None], None)) == ([None, 1], None)
    with refused(ValueError, "out for bias_grad is given, but its input is not"):
        probes.total_grad([x], x, out=(None, torch.zeros(1)))


# Shape rules


def test_a_shape_rule_multiplies_and_divides_rounding_down(probes):
    x = np.zeros((9, 2), np.float32)
    assert probes.windows(x, stride=2).shape == (4, 0, 9)
    assert probes.windows(x, (4, 1), 3).shape == (2, 1, 4)


@pytest.mark.parametrize(
    ("shape", "attributes", "error", "words"),
    [
        ((4, 4), {"stride": 0}, ValueError, "the size 1 / 0 has a divisor below 1"),
        ((4, 4), {"window": [2**62, 4]}, ValueError, "overflows"),
        ((4, 4), {"window": [9, 1]}, ValueError, "output y, the shape [-4, 4, 9]"),
        ((4, 4), {"window": [3]}, ValueError, "window has 1 entries, but must have 2"),
        ((4, 4), {"window": [3] * 3}, ValueError, "window has 3 entries, but must have 2"),
        ((4, 4), {"window": 3}, TypeError, "window: expected a list"),
        ((4,), {}, RuntimeError, "its shape rule asked for dim 1 of shape [4]"),
    ],
)
def test_a_shape_that_cannot_be_is_explained(probes, shape, attributes, error, words):
    with refused(error, "windows: ", words):
        probes.windows(np.zeros(shape, np.float32), **attributes)


# Attributes


def echo(probes, *arguments, **keywords):
    return np.from_dlpack(probes.echo(*arguments, **keywords)).tobytes().decode()


def test_every_default_reaches_the_kernel(probes):
    assert echo(probes) == f'1 {-(2**63)} inf é, "=\\) bfloat16 average -inf 1 <a> <> <b]>'


def test_every_kind_of_attribute_reaches_the_kernel(probes):
    scalars = np.False_, np.int8(5), 2, "ü", torch.int8, "SUM"
    lists = (np.float32(0.5), 3), ["x"], ["Down", "up"], [False, True]
    assert echo(probes, *scalars, *lists) == "0 5 2 ü int8 sum 0.5 3 <x> 1/0 0/1"


@pytest.mark.parametrize(
    ("attributes", "error", "words"),
    [
        ({"n": 1.5}, TypeError, "n: "),
        ({"n": 2**63}, ValueError, "n: "),
        ({"flag": "yes"}, TypeError, "flag: "),
        ({"label": None}, TypeError, "label: expected a str"),
        ({"label": "a\0b"}, ValueError, "label: "),
        ({"dtype": "float33"}, TypeError, "'float33' is not a dtype"),
        ({"words": "abc"}, TypeError, "words: expected a list"),
        ({"words": ["a", 1]}, TypeError, "words[1]: expected a str"),
        ({"words": ["a"] * 4}, ValueError, "words has 4 entries, but must have from 0 to 3"),
        ({"modes": ["up", "left"]}, ValueError, "modes[1] is 'left', but must be up or down"),
        ({"modes": ["up"]}, ValueError, "flags has length 0, but modes has length 1"),
    ],
)
def test_a_bad_attribute_is_named(probes, attributes, error, words):
    with refused(error, "echo: ", words):
        probes.echo(**attributes)


# Sizes that only the kernel knows


def test_a_kernel_gives_the_size_or_leaves_it_zero(probes, share_on_cpu):
    x = share_on_cpu(torch.zeros(2))
    assert_same(probes.open_rows(x, 3), np.full((3, 2), 7))
    assert probes.open_rows(x, 0).shape == probes.open_rows(x, 3, "idle").shape == (0, 2)


OPEN_MISTAKES = [
    ("no_data", RuntimeError, "gave y the shape [3, {n}], but never called"),
    ("break_dim", RuntimeError, "as its kernel left it, y has shape"),
    ("break_rank", RuntimeError, "y has shape [3], but must be [?, N]"),
    ("data_first", RuntimeError, "reshape it before ext_tensor_mutable_data"),
    ("reshape_again", RuntimeError, "can't go from [3, {n}] to [{n}, 3]"),
    ("other_dtype", ValueError, "can't become int32"),
    ("fail_late", IndexError, "it went wrong late"),
    ("slip_late", RuntimeError, "ext_input asked for 'misspelt'"),
]


@pytest.mark.parametrize("n", [2, 1 << 16])  # with the GIL held, and released
@pytest.mark.parametrize(("how", "error", "words"), OPEN_MISTAKES)
def test_a_mistake_with_an_unknown_size_is_explained(probes, share_on_cpu, n, how, error, words):
    with refused(error, "open_rows: ", words.format(n=n)):
        probes.open_rows(share_on_cpu(torch.zeros(n)), 3, how)


@pytest.mark.parametrize("n", [2, 1 << 16])
def test_an_unknown_size_that_cannot_be_had_raises(probes, share_on_cpu, n):
    with pytest.raises((MemoryError, RuntimeError), match=r"(?i)allocate"):
        probes.open_rows(share_on_cpu(torch.zeros(n)), 2**54 // n)


def test_other_threads_run_before_and_after_a_long_kernel_gets_its_output(probes, share_on_cpu):
    turns = np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(probes.take_turns, share_on_cpu(torch.zeros(1 << 16)), turns)
        while not call.done():
            if turns[0] % 2:
                turns[0] += 1
            time.sleep(0.001)
    assert listed(call.result()) == [7] * 3
    assert turns[0] == 4


# Kept state


def in_new_thread(probes, work):
    """Gives what `work` does, once its thread has ended and left no counter behind."""
    before, results = listed(probes.counters()), []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    deadline = time.monotonic() + 60  # join returns a moment before the thread is gone
    while listed(probes.counters()) != before:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return results[0]


def test_state_is_one_per_thread_shared_by_its_ops_and_ends_with_it(probes):
    def work():
        calls = probes.count_calls(), probes.count_along(), probes.count_calls(), probes.counters()
        return [listed(each) for each in calls]

    mine, live = listed(probes.count_calls()), listed(probes.counters())
    assert in_new_thread(probes, work) == in_new_thread(probes, work) == [1, 2, 3, live + 1]
    assert listed(probes.count_calls()) == mine + 1


def test_state_that_cannot_be_made_fails_the_call_and_is_tried_again(probes):
    def work():
        with refused(MemoryError, "count_calls: no counter can be made"):
            probes.count_calls(unmakeable=True)
        return listed(probes.count_calls())

    assert in_new_thread(probes, work) == 1


# Mistakes in kernels


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("no_message", ValueError, "it gave the status 1 with no message"),
        ("slip_in_loop", RuntimeError, "ext_dim asked for 'misspelt'"),
        ("output_in_rule", RuntimeError, "ext_output asked for 'x'"),
        ("rule_in_kernel", RuntimeError, "ext_set_output_shape is for shape rules"),
        ("rule_breaks_dim", RuntimeError, "as its shape rule left it, y has shape [99]"),
        ("huge_scratch", MemoryError, "out of memory"),
        ("grow_mut", ValueError, "its size can't change"),
    ],
)
def test_a_mistake_in_a_kernel_fails_the_call(probes, share_on_cpu, how, error, words):
    et.set_num_threads(2)
    x = share_on_cpu(torch.zeros(2))
    with refused(error, "misbehave: ", words):
        probes.misbehave(x, how)
    assert tuple(x.shape) == (2,)


# References


def varied_calls(probes, shipped, x, y, label):
    """Calls that hold their arguments in each way, and that fail at each stage."""
    calls = [
        lambda: probes.fill_wanted(x, out=(y, [False, None], None)),
        lambda: probes.fill_wanted(x, out=(None, [y, y], None)),
        lambda: probes.fill_wanted(x, out=(y, [None], None)),
        lambda: probes.presence(x, [x, x], y),
        lambda: probes.presence(x, [x, label]),
        lambda: probes.total_grad([x, y], x),
        lambda: probes.echo(label=label, words=[label], dtype=np.int8),
        lambda: probes.misbehave(x, "output_in_rule"),
        lambda: shipped.sgd_step([x], [y], 0),
        lambda: shipped.chunk(x, 2),
        lambda: shipped.positives(x),
        lambda: probes.open_rows(x, 3, "fail_late"),
        lambda: probes.open_rows(x, 3, "slip_late"),
    ]
    for call in calls:
        with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError):
            call()


def test_calls_keep_no_reference_and_no_result(probes, shipped, share_on_cpu):
    watched = [share_on_cpu(torch.ones(4)), share_on_cpu(torch.ones(4)), "".join(["la", "bel"])]

    def measure(rounds):
        for _ in range(rounds):
            varied_calls(probes, shipped, *watched)
        gc.collect()
        sys._clear_type_cache()  # which holds the names of a few thousand lookups
        return [sys.getrefcount(each) for each in watched], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, before), (later_counts, after) = measure(50), measure(500)
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert after - before < 500 * 16  # less than the smallest object, each round


def test_the_caller_has_the_only_reference_to_each_result(probes, share_on_cpu):
    first, pair, _ = probes.fill_wanted(share_on_cpu(torch.zeros(1)))
    opened, model = probes.open_rows(share_on_cpu(torch.zeros(1)), 1), object()
    entry = pair.pop()
    counts = sys.getrefcount(first), sys.getrefcount(pair), sys.getrefcount(entry)
    assert {*counts, sys.getrefcount(opened)} == {sys.getrefcount(model)}
