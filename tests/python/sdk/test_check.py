"""`ext-tensor check` finds each bug of libraries/planted.c, and passes ops that are right."""

import ext_tensor as et
import pytest
from support.command_line import ext_tensor
from support.paths import LIBRARIES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def planted():
    return et.build(LIBRARIES / "planted.c", cuda=False).path


@pytest.fixture(scope="module")
def planted_on_gpu():
    return et.build(LIBRARIES / "planted_gpu.cu").path


# Each op, what is found in it, and words from the details and from the smallest failing call.
BUGS = [
    ("divides_by_zero", "crashes", "died of SIG", "x=float32[0],"),
    ("aborts_when_large", "crashes", "SIGABRT", "x=float32[64],"),
    ("misspells", "fails", "ext_dim asked for 'M'", "x=float32[0],"),
    ("asks_for_float32", "crashes", "is float16, but float32 was expected", "x=float16[1] "),
    ("rounds_up_to_4", "writes out of bounds", "12 bytes past the end of y", "x=float32[1] "),
    ("starts_early", "writes out of bounds", "4 bytes before the start of y", "x=float32[0],"),
    ("overruns_scratch", "writes out of bounds", "end of its scratch memory", "x=float32[1] "),
    ("undersizes_its_output", "writes out of bounds", "past the end of y", "x=float32[1] "),
    ("ignores_output_strides", "writes out of bounds", "the gaps between", "out=with a step of 2"),
    ("drops_the_tail", "leaves an output unwritten", "never wrote y[16]", "x=float32[17],"),
    ("changes_its_input", "changes an input", "x[0], which is not declared mut", "x=float32[1] "),
    ("accumulates", "reads memory that it should not", "what an output held", "x=float32[1] "),
    ("trusts_scratch", "reads memory that it should not", "scratch memory", "x=float32[1] "),
    ("uses_a_neighbour", "reads memory that it should not", "outside its inputs", "float32[1] "),
    ("peeks_past_the_end", "crashes", "reading past the end of an input", "x=float32[0],"),
    ("counts_its_calls", "varies between runs", "EXT_OP_NONDETERMINISTIC", "x=float32[1] "),
    ("depends_on_the_ranges", "varies between runs", "on 4 threads", "x=float32[70001],"),
    ("ignores_strides", "depends on the layout", "every tensor is contiguous", "x=float32[2] "),
    ("expects_its_optional_output", "crashes", "with y unwanted", "x=float32[1] "),
    ("two_percent_off_grad", "wrong gradient", "y_grad is", "x=float32[] "),
    ("wrong_below_zero_grad", "wrong gradient", "is 0, but finite differences", "x=float32["),
    ("claims_identity_grad", "is not as declared", "but result_grad has", "x=float"),
    ("refuses_everything", "no call was taken", "is not right", "refuses_everything_inputs"),
]
BUGS_ON_GPU = [
    ("has_no_guard", "writes out of bounds", "past the end of y (on cuda:0)", "x=float32[1] "),
    ("has_a_wrong_factor", "CPU and GPU disagree", "y[0] is", "x=float32[1] "),
    ("launches_one_block", "leaves an output unwritten", "y[64] on cuda:0", "x=float32[65],"),
    ("assumes_alignment", "fails", "misaligned address", "offset by one element"),
    ("launches_no_blocks", "fails", "CUDA failed in its kernel", "x=float32[0],"),
    ("ignores_the_stream", "uses the wrong stream", "ext::stream_of", "x=float32[1] "),
]


def assert_found(report, op, kind, detail, call):
    assert f"{op}: FAILED: {kind}" in report
    assert detail in report
    assert call in report


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug[0])
def test_a_planted_bug_is_found_in_its_smallest_call(planted, bug):
    assert_found(ext_tensor("check", planted, "--op", bug[0], status=1), *bug)


@pytest.mark.gpu
@pytest.mark.parametrize("bug", BUGS_ON_GPU, ids=lambda bug: bug[0])
def test_a_bug_in_a_gpu_kernel_is_found(planted_on_gpu, bug):
    assert_found(ext_tensor("check", planted_on_gpu, "--op", bug[0], status=1), *bug)


@pytest.mark.gpu
def test_the_check_goes_on_after_a_kernel_spoils_cuda(planted_on_gpu):
    ops = "--op", "assumes_alignment", "--op", "fine"
    assert "fine: ok, 100 calls on cpu and cuda:0" in ext_tensor(
        "check", planted_on_gpu, *ops, status=1
    )


def test_a_hang_is_ended_and_reported(planted):
    report = ext_tensor("check", planted, "--op", "hangs", "--timeout", 1, status=1)
    assert_found(report, "hangs", "hangs", "after 1 s", "x=float32[0],")


def test_ops_that_are_odd_but_right_pass(planted):
    fine = [name for name in et.load(planted).__all__ if name.startswith("fine_")]
    report = ext_tensor("check", planted, *(f"--op={name}" for name in fine))
    assert report.count(": ok, 100 calls") == len(fine) == 7


def test_the_check_goes_on_after_a_crash_but_not_into_that_ops_gradient(tmp_path):
    source = tmp_path / "three.c"
    source.write_text("""#include <ext_tensor/pointwise.h>
        #include <stdlib.h>
        EXT_POINTWISE(first, (x), (abort(), x))
        EXT_POINTWISE_GRAD(first, (x), 1)
        EXT_POINTWISE(second, (x), x)""")
    report = ext_tensor("check", source, "--no-cuda", "--calls", 5, status=1)
    assert "first: FAILED: crashes" in report
    assert "first_grad: skipped, until first is clean" in report
    assert "second: ok, 5 calls" in report


@pytest.mark.parametrize("op", et.ops.__all__)
def test_each_built_in_op_passes(op):
    places = "cpu and cuda:0" if et.gpu_count() else "cpu"
    assert f"{op}: ok, 100 calls on {places}" in ext_tensor("check", "--op", op)


def test_a_seed_gives_the_same_report_each_time(planted):
    reports = [
        ext_tensor("check", planted, "--op=changes_its_input", "--seed", s, status=1)
        for s in (7, 7, 8)
    ]
    assert reports[0] == reports[1] != reports[2]


VALID_IDS = """
def trusts_ids_inputs(rng, table, ids):
    return {"ids": rng.integers(len(table), size=ids.shape)} if len(table) else None
"""


def check_with_hints(planted, tmp_path, hints, status):
    (tmp_path / "my hints.py").write_text(hints)
    return ext_tensor(
        "check", planted, "--op=trusts_ids", "--hints", tmp_path / "my hints.py", status=status
    )


def test_an_op_that_trusts_its_ids_passes_only_with_valid_ones(planted, tmp_path):
    assert "trusts_ids_inputs" in ext_tensor("check", planted, "--op=trusts_ids", status=1)
    assert "trusts_ids: ok, 100 calls" in check_with_hints(planted, tmp_path, VALID_IDS, 0)


@pytest.mark.parametrize(
    ("hints", "status", "words"),
    [
        ("def trusts_ids_reference(table, ids): return table[ids]", 0, "ok"),
        (
            "def trusts_ids_reference(table, ids): return table[ids] + 1e-3",
            1,
            "the reference gives",
        ),
        ("def trusts_ids_reference(table, ids): return table[ids][1:]", 1, "the shape of y is [1]"),
        (
            "def trusts_ids_reference(table, ids): return table[ids] + 1e-3\n"
            "trusts_ids_tolerance = 2e-3",
            0,
            "ok",
        ),
        ("def trusts_ids_reference(table): return 1 / 0", 2, "ZeroDivisionError"),
        ("def trust_ids_reference(): pass", 2, "the library has no op trust_ids"),
        ("def trusts_ids_inputs(): return {'id': 0}", 2, "'id', which trusts_ids does not take"),
        ("def (", 2, "SyntaxError"),
    ],
)
def test_hints_are_followed_and_their_mistakes_are_named(planted, tmp_path, hints, status, words):
    assert words in check_with_hints(planted, tmp_path, VALID_IDS + hints, status)


def test_a_slow_reference_is_not_called_a_hang(planted, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef fine_sum_reference(x):\n    time.sleep(1.5)\n    return (x * x).sum()"
    )
    options = "--op=fine_sum", "--calls=1", "--timeout=1", "--hints", tmp_path / "slow.py"
    assert "fine_sum: ok" in ext_tensor("check", planted, *options)


@pytest.mark.parametrize(
    ("wrong", "status"),
    [("z.flat[2000::2000] ^= 1", 0), ("z.flat[2000::2000] ^= 2", 1), ("z.flat[2000::100] ^= 1", 1)],
)
def test_a_rounded_integer_may_rarely_be_off_by_one(tmp_path, wrong, status):
    (tmp_path / "off.py").write_text(f"""
import numpy as np
def cast_inputs(x): return {{"x": np.ones(x.shape), "dtype": "int8"}}
def cast_reference(x):
    z = np.ones(x.shape, "int8")
    {wrong} * (x.dtype == "float64")
    return z
""")
    ext_tensor("check", "--op=cast", "--hints", tmp_path / "off.py", status=status)


def test_what_can_not_be_checked_is_not_called_clean(planted, tmp_path):
    assert "no op 'nothing'" in ext_tensor("check", planted, "--op=nothing", status=2)
    assert "absent.py" in ext_tensor("check", planted, "--hints", tmp_path / "absent.py", status=2)
    (tmp_path / "bare.c").write_text("#include <ext_tensor.h>\nEXT_OP(bare) = {0};")
    assert "no op could be checked" in ext_tensor(
        "check", tmp_path / "bare.c", "--no-cuda", status=2
    )
