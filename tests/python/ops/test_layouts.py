"""The strided loops that casts, copies and pointwise ops share, on every layout and kind of
broadcast."""

import ext_tensor as et
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.layouts import LAYOUTS
from support.tensors import LaidOut, blank, randn, to

# One dtype of each size, since elements are moved by size.
SIZES = ["int8", "float16", "float32", "float64", "complex128"]
SHAPES = [(), (1,), (1031,), (67, 1), (67, 3), (5, 3, 49), (67, 131), (65, 3, 71), (3, 0, 5)]


def sample(shape, dtype="float32"):
    if dtype == "int8":
        return torch.randint(-128, 128, shape, dtype=torch.int8)
    return randn(shape, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", SIZES)
def test_inputs_and_outputs_may_have_any_layout(dtype, layout, device):
    for shape in SHAPES:
        x, y = sample(shape, dtype), sample(shape, dtype)
        laid_x, laid_y = LaidOut(x, layout, device), LaidOut(y, layout, device)
        assert_same(ops.elementwise_sub(laid_x, laid_y), x - y, dtype, note=shape)
        assert_same(ops.elementwise_sub(x.to(device), laid_y), x - y, dtype, note=shape)
        out = blank(shape, dtype, layout, device)
        ops.elementwise_sub(*to(device, x, y), out=out)
        assert_same(out, x - y, note=shape)
        ops.elementwise_sub(laid_x, y.to(device), out=laid_x)
        assert_same(laid_x, x - y, note=shape)


@pytest.mark.parametrize("x_layout", LAYOUTS)
def test_each_operand_may_have_a_layout_of_its_own(x_layout, device):
    x, y = randn((67, 2, 69)), randn((67, 2, 69))
    laid_x = LaidOut(x, x_layout, device)
    for y_layout in LAYOUTS:
        laid_y = LaidOut(y, y_layout, device)
        for out_layout in ("shifted", "reversed", "rotated"):
            out = blank(x.shape, "float32", out_layout, device)
            ops.elementwise_sub(laid_x, laid_y, out=out)
            assert_same(out, x - y, note=(y_layout, out_layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "bfloat16"), ("float16", "float64"), ("int8", "float32"), ("int8", "complex128")],
)
def test_casts_read_and_write_any_layout(source, target, layout, device):
    for shape in SHAPES:
        x = sample(shape, source)
        want = x.to(getattr(torch, target))
        assert_same(ops.cast(LaidOut(x, layout, device), target), want, target, note=shape)
        out = blank(shape, target, layout, device)
        ops.cast(x.to(device), target, out=out)
        assert_same(out, want, note=shape)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", SIZES)
def test_contiguous_and_copy_to_read_any_layout(dtype, layout, device):
    for shape in SHAPES:
        x = sample(shape, dtype)
        source = LaidOut(x, layout, device)
        t = et.from_dlpack(source)
        assert_same(t.copy_to("cpu"), x, dtype, note=shape)
        dense = t.contiguous()
        assert x.numel() == 0 or torch.from_dlpack(dense).is_contiguous()
        assert_same(dense.copy_to("cpu"), x, dtype, note=shape)


@pytest.mark.parametrize("dtype", SIZES)
def test_every_short_length_ends_at_the_right_element(dtype, device):
    for length in [*range(1, 20), 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1025]:
        x, y = sample((length,), dtype), sample((length,), dtype)
        out = blank((length,), dtype, "dense", device)
        ops.elementwise_add(*to(device, x, y), out=out)
        assert_same(out, x + y, note=length)


@pytest.mark.parametrize("inner", [1, 3, 8, 49, 64, 1100])
@pytest.mark.parametrize("dtype", SIZES)
def test_any_dims_may_be_broadcast(dtype, inner, device):
    x = sample((5, 7, inner), dtype)
    for shape in [(1,), (inner,), (7, 1), (5, 1, 1), (7, inner), (5, 1, inner), (5, 7, 1)]:
        y = sample(shape, dtype)
        assert_same(ops.elementwise_sub(*to(device, x, y)), x - y, note=shape)
        expanded = y.to(device).expand(x.shape)
        assert_same(ops.elementwise_sub(expanded, x.to(device)), y - x, note=shape)
    column, row = sample((37, 1), dtype), sample((inner,), dtype)
    assert_same(ops.elementwise_sub(*to(device, column, row)), column - row)


@pytest.mark.parametrize("width", [64, 100, 130, 192, 193, 1000])
@pytest.mark.parametrize("dtype", SIZES)
def test_a_slice_of_longer_rows_may_be_read_and_written_in_place(dtype, width, device):
    whole, row = to(device, sample((3, 21, width + 5), dtype), sample((width,), dtype))
    x, expected = whole[:, 1:, 2:-3], whole.clone()
    expected[:, 1:, 2:-3] -= row
    assert_same(ops.elementwise_sub(x, row), expected[:, 1:, 2:-3])
    ops.elementwise_sub(x, row, out=x)
    assert_same(whole, expected)


@pytest.mark.parametrize("width", [64, 100, 192, 1000, 2500])
@pytest.mark.parametrize("dtype", SIZES)
def test_an_operand_may_have_one_value_for_each_row_or_plane(dtype, width, device):
    whole = sample((3, 21, width + 5), dtype).to(device)
    x = whole[:, 1:, 2:-3]
    for shape in [(3, 20, 1), (20, 1), (3, 1, 1), ()]:
        y = sample(shape, dtype).to(device)
        assert_same(ops.elementwise_sub(x, y), x - y, note=shape)
        assert_same(ops.elementwise_sub(y, x), y - x, note=shape)
        expected = whole.clone()
        expected[:, 1:, 2:-3] -= y
        ops.elementwise_sub(x, y, out=x)
        assert_same(whole, expected, note=shape)


@pytest.mark.parametrize(("rows", "width"), [(1700, 1000), (15_000, 222)])
def test_a_slice_of_longer_rows_may_be_larger_than_the_cache(rows, width, device):
    x, column = to(device, torch.rand(rows, width + 3) * 100, randn((rows, 1)))
    x = x[:, 3:]
    assert torch.equal(ops.elementwise_mul(x, column), x * column)
    assert torch.equal(ops.cast(x, "int32"), x.int())


@pytest.mark.parametrize("span", [7, 8, 9, 15, 16, 17, 31, 151])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_narrow_elements_may_come_in_spans_that_end_inside_a_pack(dtype, span, device):
    whole, column = to(device, sample((67, 9, span + 3), dtype), sample((67, 9, 1), dtype))
    for x in (whole[..., 3:], whole[..., :-3], whole[:, 1:, 1:-2], whole[:1, :, 1:-2]):
        y = column[:, : x.shape[1]]
        assert_same(ops.elementwise_sub(x, y), x - y, note=x.stride())
        assert_same(ops.elementwise_sub(y, x), y - x, note=x.stride())


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 12, 24, 70])
@pytest.mark.parametrize("dtype", SIZES)
def test_any_number_of_channels_may_be_first_in_one_operand_and_last_in_the_other(
    dtype, channels, device
):
    x, y = to(device, sample((2, channels, 1031), dtype), sample((2, 1031, channels), dtype))
    assert_same(ops.elementwise_sub(x, y.mT), x - y.mT)
    assert_same(ops.elementwise_sub(y, x.mT), y - x.mT)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((132, 160), (1, 0)),  # aligned both ways
        ((130, 160), (1, 0)),  # aligned rows, against an unaligned stride
        ((133, 161), (1, 0)),  # packs that go on in the next row
        ((3, 161), (1, 0)),  # too few rows for any to be aligned alike
        ((5, 3, 48), (0, 2, 1)),
        ((5, 12, 48), (0, 2, 1)),
        ((5, 49, 48), (0, 2, 1)),
        ((37, 12, 49), (0, 2, 1)),
        ((40, 37, 3), (1, 0, 2)),  # short spans that the permutation leaves whole
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", SIZES)
def test_an_input_may_be_permuted(dtype, shape, order, device):
    x, y = to(device, sample(shape, dtype), sample(shape, dtype))
    permuted = y.permute(order).contiguous().permute(order)
    assert_same(ops.elementwise_sub(x, permuted), x - y)
    assert_same(et.from_dlpack(permuted).contiguous(), y)


def test_a_broadcast_input_may_be_larger_than_the_cache(device):
    y = sample((1021,)).repeat(2100).to(device)
    x = torch.arange(5.0, device=device)[:, None] * y
    assert torch.equal(ops.elementwise_sub(x, y), x - y)


@pytest.mark.parametrize("shape", [(2, 3) * 5 + (2,), (2, 1, 1) * 10 + (1, 3)], ids=len)
def test_high_ranks_work_when_no_dims_can_merge(shape, device):
    x, y = randn(shape), randn(shape)
    transposed = LaidOut(y, "transposed", device)
    out = blank(shape, "float32", "stepped", device)
    ops.elementwise_sub(x.to(device), transposed, out=out)
    assert_same(out, x - y)
    assert_same(et.from_dlpack(transposed).contiguous(), y)
    alternate = randn([n if d % 2 else 1 for d, n in enumerate(shape)])
    assert_same(ops.elementwise_sub(*to(device, x, alternate)), x - alternate)


def test_rank_33_is_refused():
    with refused(BufferError, "33", "32"):
        ops.cast(torch.ones((1,) * 33), "float64")


def test_an_empty_dim_broadcasts_against_one(device):
    x, y = to(device, torch.ones(0, 1, dtype=torch.int32), torch.zeros(3, dtype=torch.int32))
    assert ops.elementwise_div(x, y).shape == (0, 3)


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (3, 2, 1, 0), (1, 0, 2, 3)])
def test_a_result_keeps_the_layout_of_its_dense_input(order, device):
    x = randn((2, 3, 4, 5)).to(device).permute(order)
    weight = randn(x.shape[-1]).to(device)
    for got, want in [
        (ops.elementwise_mul(x, weight), x * weight),
        (ops.elementwise_mul(weight, x), x * weight),
        (ops.cast(x, "float64"), x.double()),
    ]:
        assert got.stride() == x.stride()
        assert_same(got, want)


def test_the_result_of_a_view_with_gaps_has_none(device):
    x = randn((6, 10)).to(device)[::2, 1::3]
    assert ops.elementwise_add(x, x).is_contiguous()


@pytest.mark.parametrize("layout", ["dense", "shifted", "padded", "transposed"])
def test_outputs_larger_than_the_cache_are_written_whole(layout, device):
    """Past 12 MB the CPU's stores bypass the cache, and they must be aligned."""
    x, row = torch.rand(3203, 1031), randn(1031)
    half = x.half()
    for call, want in [
        (lambda out: ops.elementwise_add(*to(device, x, row), out=out), x + row),
        (lambda out: ops.cast(half.to(device), "float32", out=out), half.float()),
    ]:
        out = blank(x.shape, "float32", layout, device)
        call(out)
        assert torch.equal(out.read(), want)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_long_misaligned_output_is_written_from_end_to_end(dtype, device):
    x = sample((1021,), dtype).repeat(8300).to(device)
    out, want = x.clone(), x.clone()
    want[3:-1] = x[4:] - x[:-4]
    ops.elementwise_sub(x[4:], x[:-4], out=out[3:-1])
    assert torch.equal(out, want)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_large_outputs_of_narrow_dtypes_may_be_new_or_in_place(dtype, device):
    x = sample((1021,), dtype).repeat(13_001 // getattr(torch, dtype).itemsize).to(device)
    want = x + x
    assert torch.equal(ops.elementwise_add(x, x), want)
    ops.elementwise_add(x, x, out=x)
    assert torch.equal(x, want)
