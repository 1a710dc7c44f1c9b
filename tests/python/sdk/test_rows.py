"""The row layer, through the formulas of libraries/rows.op: each way in which it divides rows among
threads, and each layout."""

import itertools

import ext_tensor as et
import pytest
import torch
import torch.nn.functional as F
from support.asserts import assert_same
from support.layouts import LAYOUTS
from support.paths import LIBRARIES
from support.tensors import LaidOut, blank, bytes_of, on_cpu

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

# Widths at which a GPU gives a row part of a warp, a warp, a block or a cluster, works through it
# in column tiles, or splits it between launches; each with and without whole packs.
SHAPES = [
    *[(70, width) for width in (1, 3, 8, 31, 64, 100, 257, 768)],
    *[(19, width) for width in (1025, 4096, 9001, 16384)],
    (1100, 40),
    (2500, 77),
    (5, 20000),
    (18, 50257),
    (3, 70000),
    (1, 300001),
]
# With enough rows to fill a GPU, narrow ones go in tiles too.
ON_GPU_ALONE = [
    *[(70000, 33), (24000, 198), (3000, 1001), (600, 8200)],
    *[(600, 40001), (40, 200000), (2, 3000017)],
]


def cases(shapes=SHAPES, more=ON_GPU_ALONE):
    on_gpu = [pytest.param("cuda", shape, marks=pytest.mark.gpu) for shape in shapes + more]
    return pytest.mark.parametrize(
        "device, shape", [("cpu", shape) for shape in shapes] + on_gpu, ids=str
    )


@pytest.fixture(scope="module")
def lib(build_cache):
    return et.build(LIBRARIES / "rows.op")


def normal(shape, dtype, device):
    return torch.randn(shape).to(device, dtype)


def assert_rounded(got, want, note=""):
    """Within its own rounding, and that of the arithmetic on the largest value."""
    assert got.shape == want.shape, note
    if want.numel():
        arithmetic = 1e-12 if got.dtype == F64 else 1e-5
        bound = torch.finfo(got.dtype).eps * want.abs() + arithmetic * (want.abs().max() + 1)
        assert ((got.double() - want).abs() <= bound).all(), note


def assert_like(op, reference, *inputs):
    """The first result, and the gradient of each float input.

    The reference runs on the CPU, as initcheck finds fault with PyTorch's own column sums.
    """

    def run(function, args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        y = function(*args)
        y = y[0] if isinstance(y, tuple) else y
        incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16)
        leaves = [x for x in args if x.requires_grad]
        return [y, *torch.autograd.grad(y, leaves, incoming.to(y))]

    exact = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]
    pairs = zip(run(op, inputs), run(reference, exact), strict=True)
    for number, (got, want) in enumerate(pairs):
        assert_rounded(got, want.to(got.device), f"result or gradient {number}")


def norm(x, weight, bias=None):
    return F.layer_norm(x, weight.shape, weight, bias, 0.01)


def gated(x, gate, scale, shift):
    return (x * gate * scale[..., None]).softmax(-1) + shift * x


def loss(x, t):
    return x.logsumexp(-1) - x.gather(-1, t.long()[..., None])[..., 0] + (x * x).mean(-1)


def assert_noisy(lib, x, bias):
    seed = torch.tensor(5, device=x.device)
    slope = torch.tensor(0.5, dtype=x.dtype, device=x.device)
    shape = torch.broadcast_shapes(x.shape, bias.shape)
    flat = torch.zeros(shape.numel())
    drawn = lib.noisy(flat, flat, torch.tensor(0.0), seed.cpu())[1].view(shape)
    assert torch.equal(lib.noisy(x, bias, slope, seed)[1].cpu(), drawn)
    assert_like(lib.noisy, lambda x, b, a, _: (x * a + b) * x * drawn, x, bias, slope, seed)


@cases()
@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_passes_and_column_sums_at_any_width(lib, device, shape, dtype):
    weight, bias = normal((2, shape[1]), dtype, device)
    assert_like(lib.norm, norm, normal(shape, dtype, device) + 3, weight, bias)


@cases()
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_each_reduction_at_any_width(lib, device, shape, dtype):
    x = normal(shape, dtype, device)
    x[::2, shape[1] // 3] = x[::2, -1] = 9  # a tie, which the first column wins
    t = torch.randint(shape[1], shape[:1], dtype=torch.int32).to(device)
    assert_like(lib.summary, loss, x, t)
    _, low, top, count = lib.summary(x, t)
    x = x.cpu()  # racecheck finds fault with PyTorch's own reductions of very wide rows
    assert_same(low, x.amin(-1))
    assert_same(top, x.argmax(-1))
    assert_same(count, ((x > 0) * torch.arange(shape[1])).sum(-1))


@cases()
def test_broadcast_operands_at_any_width(lib, device, shape):
    rows, width = shape
    for dtype, gate in (BF16, (2, 1, width)), (F32, (rows, 1)), (BF16, (2, rows, width)):
        shapes = (2, rows, width), gate, (rows,), ()
        assert_like(lib.gated, gated, *[normal(each, dtype, device) for each in shapes])


@cases()
def test_pointwise_sums_and_draws_at_any_width(lib, device, shape):
    for dtype, bias in (BF16, shape[1:]), (F32, (shape[0], 1)), (BF16, shape):
        assert_noisy(lib, normal(shape, dtype, device), normal(bias, dtype, device))


@cases()
def test_a_row_reads_old_values_while_it_is_written_in_place(lib, device, shape):
    x, scale = normal(shape, F32, device), normal(shape[:1], F32, device)
    t = torch.randint(shape[1], shape[:1], dtype=torch.int32).to(device)
    want = x * scale[:, None] - x.gather(1, t.long()[:, None]), scale + 1
    lib.rescale(x, scale, t)
    assert_same(x, want[0])
    assert_same(scale, want[1])


@pytest.mark.parametrize("kept", list(itertools.product([False, True], repeat=4)), ids=str)
def test_a_gradient_is_summed_over_any_set_of_dims(lib, device, kept):
    shape = (3, 5, 40, 24)
    small = [size if keeps else 1 for size, keeps in zip(shape, kept, strict=True)]
    x, gate, scale, shift = (normal(each, F32, device) for each in (shape, small, small[1:3], ()))
    assert_like(lib.gated, gated, x, gate, scale, shift)
    assert_noisy(lib, x, gate)
    assert_noisy(lib, x.contiguous(memory_format=torch.channels_last), gate)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_dims_that_alternate_past_what_a_kernel_takes(lib, device, dtype):
    shape, small = (2, 3, 2, 3, 2, 3, 9), (2, 1, 2, 1, 2, 1, 9)
    x, gate, scale, shift = (normal(s, dtype, device) for s in (shape, small, (3, 1, 3), ()))
    assert_like(lib.gated, gated, x, gate, scale, shift)
    assert_noisy(lib, x.transpose(1, 5), gate)
    assert_like(lib.norm, norm, x.permute(5, 4, 3, 2, 1, 0, 6), normal((9,), dtype, device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [24, 531, 20011])
def test_any_layout_is_read_and_written_within_its_bounds(lib, device, layout, width):
    x, weight = normal((3, 4, width), BF16, "cpu"), normal((width,), BF16, "cpu")
    for reading, writing in (layout, "dense"), ("dense", layout), (layout, layout):
        out = blank(x.shape, "bfloat16", writing, device)
        lib.norm(LaidOut(x, reading, device), LaidOut(weight, reading, device), out=out)
        assert_rounded(on_cpu(out), norm(x.double(), weight.double()))


@pytest.mark.parametrize("start", range(1, 9))
def test_slices_of_columns_ignore_their_neighbours(lib, device, start):
    wider = torch.full((300, 203), torch.nan, dtype=BF16, device=device)
    x = wider[:, start : start + 187].normal_()
    assert_like(lib.norm, norm, x, x[0], x[-1])
    assert_noisy(lib, x, x[0])


def test_dtypes_without_a_kernel_of_their_own_round_as_any(lib, device):
    small = torch.randint(-128, 128, (50,), dtype=torch.int8).to(device)
    for first, second in itertools.product([F16, BF16], repeat=2):
        a, b = normal((7, 50), first, device), normal((7, 50), second, device)
        want = (a.float() * b).to(second).float() + small - b.amax(-1, keepdim=True)
        assert_same(lib.mixed(a, b, small), want.to(first))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (4, 0), (0, 0)], ids=str)
def test_sums_over_nothing_are_zero(lib, device, shape):
    shapes = shape, shape[-1:], (1,), ()
    assert_like(lib.gated, gated, *[normal(each, F32, device) for each in shapes])
    assert_noisy(lib, normal(shape, F32, device), normal((1,), F32, device))


@cases([(1, 5_000_000), (300_000, 4)], [])
def test_long_sums_keep_their_digits(lib, device, shape):
    x = (torch.rand(shape) + 1).to(device).requires_grad_()
    bias = torch.zeros(shape[1], device=device, requires_grad=True)
    y = lib.norm(x, torch.ones_like(bias), bias)
    y.backward(x.detach())
    torch.testing.assert_close(bias.grad.cpu().double(), x.cpu().double().sum(0), rtol=2e-6, atol=0)
    t = torch.zeros(shape[0], dtype=torch.int32, device=device)
    torch.testing.assert_close(
        lib.summary(x, t)[0].double(), loss(x.double(), t), rtol=1e-6, atol=0
    )


@cases([(3000, 100), (40, 5000), (2, 200_000)], [(3000, 1001), (600, 40001)])
def test_bits_are_the_same_in_every_call_and_any_number_of_threads(lib, device, shape):
    inputs = [normal(each, F32, device).requires_grad_() for each in (shape, shape[1:], (1,), ())]
    incoming, seen = normal(shape, F32, device), set()
    for threads in 1, 2, 3, 7:
        et.set_num_threads(threads)
        y = lib.gated(*inputs)
        results = [y, *torch.autograd.grad(y, inputs, incoming)]
        seen.add(b"".join(bytes_of(each.detach()) for each in results))
    assert len(seen) == 1
