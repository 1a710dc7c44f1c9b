"""Ops that are written on the row layer with no formula: docs/rows.md's RMSNorm, and a gather."""

import ext_tensor as et
import pytest
import torch
from support import philox
from support.asserts import assert_same, refused
from support.layouts import LAYOUTS
from support.manual import blocks, not_in_an_example, page
from support.paths import EXAMPLES, LIBRARIES
from support.tensors import LaidOut, blank, randn, to

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def by_hand():
    stems = "rms_norm", "rms_norm_grad"
    files = [EXAMPLES / f"{stem}{end}" for stem in stems for end in (".c", ".cu")]
    return et.build(files, name="rms_norm_by_hand")


@pytest.fixture(scope="module")
def gathers():
    return et.build(
        [LIBRARIES / "gathers.c", LIBRARIES / "gathers_gpu.cu"], cuda=et.gpu_count() > 0
    )


@pytest.fixture(scope="module")
def products():
    return et.build(
        [LIBRARIES / "products.c", LIBRARIES / "products_gpu.cu"], cuda=et.gpu_count() > 0
    )


def with_gradients(norm, x, weight, y_grad):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = norm(x, weight, 1e-6)
    return [
        each.detach().cpu().double() for each in (y, *torch.autograd.grad(y, (x, weight), y_grad))
    ]


def pytorchs(x, weight, eps):
    return torch.rms_norm(x, weight.shape, weight, eps)


def test_the_pages_code_is_the_examples_code():
    shown = blocks(page("rows.md"), "c|cuda")
    assert not_in_an_example(shown) == []
    assert {(EXAMPLES / f"rms_norm{end}").read_text() for end in (".h", ".c", ".cu")} <= set(shown)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(300, 7), (70, 768), (9, 4099), (2, 70001)])
def test_values_and_gradients_are_rounded_once(by_hand, device, dtype, rows, width):
    wider = torch.randn(2 * rows + 1, width + 3).to(device, dtype)
    inputs = wider[:rows, 3:], wider[rows, :width], wider[rows + 1 :, :width]
    exact = with_gradients(pytorchs, *(each.double() for each in inputs))
    for got, want in zip(with_gradients(by_hand.rms_norm, *inputs), exact, strict=True):
        floor = 8 * torch.finfo(torch.float32).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=torch.finfo(dtype).eps, atol=floor)


@slow
def test_either_gradient_may_be_left_out(by_hand, device):
    x, y_grad = torch.randn(2, 40, 100, device=device)
    x_grad, weight_grad = by_hand.rms_norm_grad(x, x[0], y_grad)
    assert torch.equal(by_hand.rms_norm_grad(x, x[0], y_grad, out=(None, False))[0], x_grad)
    assert torch.equal(by_hand.rms_norm_grad(x, x[0], y_grad, out=(False, None))[1], weight_grad)


@slow
@pytest.mark.parametrize("shape", [(8, 50_000), (50_000, 8)], ids=["along_rows", "down_columns"])
def test_a_sum_of_50000_values_is_as_accurate_as_pytorchs(by_hand, device, shape):
    # Nearly equal terms round the same way, so one float accumulator would pile their errors up.
    x, y_grad = 1.1 + torch.rand(2, *shape) / 1000
    inputs = x, torch.randn(shape[1]), y_grad
    exact = with_gradients(pytorchs, *(each.double() for each in inputs))

    def errors(norm):
        results = with_gradients(norm, *(each.to(device) for each in inputs))
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])

    ours, theirs = errors(by_hand.rms_norm), errors(pytorchs)
    assert (ours <= 2 * theirs.clamp(min=torch.finfo(torch.float32).eps)).all(), (ours, theirs)


@pytest.mark.parametrize("skipped", [0, 3], ids=["aligned", "sliced"])
@pytest.mark.parametrize("width", [1, 7, 128, 1001, 4096, 70_001])
def test_a_term_that_is_set_to_a_product_holds_that_product(products, device, width, skipped):
    """Powers of two keep every step exact."""
    x = (2.0 ** torch.randint(3, (37, skipped + width))).to(device)[:, skipped:]
    squares = x.cpu().square()
    sums = [terms.sum(1) for terms in (squares, squares, squares + 1, x.cpu())]
    for got, want in zip(products.square(x), [squares, *sums], strict=True):
        assert_same(got, want)


# ---- The gather ----------------------------------------------------------------------------------


def lookups(shape, *key_shapes):
    """The arguments of look_up, on the CPU, and the sum that they pick."""
    stores = [randn((7 + k, shape[-1])) for k in range(len(key_shapes))]
    keys = [torch.randint(7, each) for each in key_shapes]
    total = torch.zeros(shape)
    for picks, store in zip(keys, stores, strict=True):
        total += store[picks[..., 0] if picks.ndim == len(shape) else picks]
    return (torch.empty(shape), [keys[0].int(), *keys[1:]], stores), total


@pytest.mark.parametrize("width", [0, 1, 7, 64, 1001, 20_000])
@pytest.mark.parametrize(
    ("rows", "key_shapes"),
    [
        ((70,), [(70,)]),
        ((70,), [(70, 1), (1,), ()]),
        ((5, 13), [(5, 13), (1, 13), (5, 1), (13,), (5, 13, 1)]),
        ((9, 1), [(9, 1)] * 64),
        ((2, 0), [(2, 0)]),
    ],
    ids=["tokens", "stretched", "batch", "most_tables", "no_rows"],
)
def test_a_program_with_no_reduction_stores_the_gathered_sum(
    gathers, device, rows, key_shapes, width
):
    arguments, want = lookups((*rows, width), *key_shapes)
    assert_same(gathers.look_up(*to(device, *arguments)), want)


@pytest.mark.parametrize("width", [5, 33, 101, 128, 193, 384, 385, 1023, 2049, 8199, 40_001])
def test_each_gathered_element_counts_once_and_knows_its_column(gathers, device, width):
    """Small integers keep the sums exact. With so many rows, a GPU's thread takes several."""
    rows = 2**22 // max(width, 64)
    keys, store = torch.randint(9, (rows,)), torch.randint(-9, 9, (9, width)).float()
    store[range(9), [0, 1, *range(-4, 0), *torch.randint(width, (3,))]] = 9
    like, seed = torch.empty(rows, width), torch.tensor(7)
    draws, argmax, moment = gathers.survey(*to(device, like, [keys], [store], seed))
    assert_same(argmax, store.argmax(1)[keys])
    assert_same(moment, (store * (torch.arange(width) % 5)).sum(1)[keys])
    assert_same(draws[:2].flatten(), torch.as_tensor(philox.uniform(7, 2 * width)).float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gathers_ids_and_tables_may_have_any_layout(gathers, device, layout):
    (like, *lists), want = lookups((5, 3, 24), (5, 3), (1, 3))
    lists = [[LaidOut(each, layout, device) for each in tensors] for tensors in lists]
    assert_same(gathers.look_up(like.to(device), *lists), want)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [(3, 5), (5, 3)], ids=str)
def test_the_result_of_a_gather_may_have_any_layout(gathers, device, rows, layout):
    arguments, want = lookups((*rows, 8), rows)
    out = blank(want.shape, "float32", layout, device)
    assert_same(gathers.look_up(*to(device, *arguments), out=out), want)


@pytest.mark.parametrize("rows", [(3, 5), (5, 3), (300, 3)], ids=str)
@pytest.mark.parametrize("width", [8, 101, 385])
def test_an_input_beside_a_gather_may_broadcast_along_any_dim(gathers, device, rows, width):
    arguments, total = lookups((*rows, width), rows)
    for shift in randn((rows[1], width)), randn((rows[0], 1, width)), randn((*rows, 1)):
        assert_same(gathers.look_up(*to(device, *arguments, shift)), total + shift)


def test_a_gather_of_float16_is_rounded_once_on_the_cpu_and_needs_its_own_gpu_kernel(
    gathers, device
):
    (like, keys, stores), _ = lookups((6, 40), (6,), (6,), (6,))
    narrow = [store.half() for store in stores]
    want = sum(store[picks].float() for picks, store in zip(keys, narrow, strict=True)).half()
    if device == "cpu":
        assert_same(gathers.look_up(like.half(), keys, narrow), want)
        return
    with refused(RuntimeError, "look_up", "no GPU kernel for these dtypes"):
        gathers.look_up(*to(device, like.half(), keys, narrow))


@pytest.mark.parametrize("bad", [-1, 8, 2**32])
@pytest.mark.parametrize(
    ("rows", "at", "words"), [((700,), 650, "650"), ((3, 5), (2, 1), "(2, 1)")], ids=["1d", "2d"]
)
def test_a_bad_id_is_named_by_the_ops_own_parameters(gathers, device, rows, at, words, bad):
    (like, keys, stores), want = lookups((*rows, 12), rows, rows)
    keys[1][at], want[at] = bad, torch.nan
    out = torch.zeros_like(like, device=device)
    with refused(IndexError, f"look_up: keys[1] holds {bad} at {words}, but stores[1] has 8 rows"):
        gathers.look_up(*to(device, like, keys, stores), out=out)
    if device == "cuda":
        assert_same(out, want)


KEYS, STORE = torch.zeros(2, dtype=torch.int64), torch.ones(3, 4)
COUNTS_OR_RANK = "a gather needs one or two dims of rows, and from 1 to 64 of both keys and stores"


@pytest.mark.parametrize(
    ("shape", "keys", "stores", "words"),
    [
        ((4,), [KEYS], [STORE], COUNTS_OR_RANK),
        ((1, 1, 2, 4), [KEYS], [STORE], COUNTS_OR_RANK),
        ((2, 4), [KEYS], [STORE] * 2, COUNTS_OR_RANK),
        ((2, 4), [KEYS] * 65, [STORE] * 65, COUNTS_OR_RANK),
        ((3, 4), [KEYS], [STORE], "keys[0] is int64 [2] and stores[0] is float32 [3, 4], which"),
        ((2, 4), [KEYS.expand(2, 2)], [STORE], "keys[0] is int64 [2, 2]"),
        ((2, 4), [KEYS.short()], [STORE], "keys[0] is int16"),
        ((2, 5), [KEYS], [STORE], "which can't give rows of [2, 5]"),
        ((2, 4), [KEYS], [STORE[0]], "stores[0] is float32 [4]"),
        ((2, 4), [KEYS], [STORE.int()], "stores[0] is int32"),
        ((2, 4), [KEYS] * 2, [STORE, STORE.half()], "stores[1] is float16"),
    ],
)
def test_tensors_that_make_no_gather_are_refused(gathers, device, shape, keys, stores, words):
    with refused(ValueError, "look_up", words):
        gathers.look_up(*to(device, torch.empty(shape), keys, stores))


UNSUITED = "a gather needs a row program of its width and computing type"


@pytest.mark.parametrize(
    "how",
    ["ungathered", "twice", "column_sum", "broadcast_sum", "other_width", "no_width", "no_gather"],
)
def test_a_program_that_does_not_suit_its_gather_is_refused(gathers, how):
    with refused(RuntimeError, "misuses", UNSUITED):
        gathers.misuses(torch.empty(2, 4), [KEYS], [STORE], how)


def test_a_program_in_float_can_not_gather_doubles(gathers):
    with refused(RuntimeError, "look_up", UNSUITED):
        gathers.look_up(torch.empty(2, 4), [KEYS], [STORE.double()])


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("null_like", ValueError, "ext_gather_open: an argument is NULL"),
        ("unknown_name", RuntimeError, "asked for 'tables', but the declaration has nothing"),
    ],
)
def test_a_mistake_in_opening_a_gather_is_named(gathers, how, error, words):
    with refused(error, "misuses", words):
        gathers.misuses(torch.empty(2, 4), [KEYS], [STORE], how)
