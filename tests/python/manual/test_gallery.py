"""Takes the gallery's formulas from docs/formulas.md, and compares them with PyTorch in float64."""

import re

import ext_tensor as et
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.manual import blocks, page
from support.paths import EXAMPLES, ROOT
from support.philox import uniform

REFERENCE, GALLERY = page("formulas.md").split("\n## Gallery\n")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPE = (3, 5, 203)

slow = pytest.mark.slow
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@pytest.fixture(scope="module")
def gallery():
    return et.define("\n".join(blocks(GALLERY, "c")), "gallery")


def normal(dtype, shape=SHAPE):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def assert_near(got, want, computing=torch.float32):
    """Allows one unit of the result's dtype, and 16 of the computing type at the largest value."""
    own = torch.finfo(got.dtype)
    floor = 16 * torch.finfo(computing).eps * want.abs().max().item() + own.tiny * own.eps
    torch.testing.assert_close(got.double().cpu(), want, rtol=own.eps, atol=floor)


def assert_agree(op, reference, device, *inputs):
    """In each output, and in the gradient of each float input."""

    def run(function, tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        outputs = function(*tensors)
        return [x for x in tensors if x.requires_grad], torch.utils._pytree.tree_leaves(outputs)

    ours, got = run(op, [x.to(device) for x in inputs])
    theirs, want = run(reference, [x.double() if x.is_floating_point() else x for x in inputs])
    seeds = [normal(y.dtype, y.shape) for y in got]
    got += torch.autograd.grad(got, ours, [seed.to(device) for seed in seeds])
    want += torch.autograd.grad(want, theirs, [seed.double() for seed in seeds])
    computing = torch.promote_types(inputs[0].dtype, torch.float32)
    for mine, exact in zip(got, want, strict=True):
        assert_near(mine.detach(), exact.detach(), computing)


def test_each_op_of_the_gallery_has_a_test_here():
    names = re.findall(r"^op (\w+)", GALLERY, re.MULTILINE)
    assert len(names) >= 10
    assert [name for name in names if f"test_{name}" not in globals()] == []


def test_the_mistake_is_reported_as_shown(tmp_path):
    source = tmp_path / "norms.op"
    source.write_text((EXAMPLES / "norms.op").read_text().replace("* weight", "* wieght"))
    with pytest.raises(RuntimeError) as caught:
        et.build(source, cuda=False)
    shown = re.search(r"^norms\.op:.*?\^$", REFERENCE, re.MULTILINE | re.DOTALL)[0]
    assert shown in str(caught.value)


def test_the_page_names_every_function():
    table = (ROOT / "src" / "formula" / "primitives.c").read_text()
    names = set(re.findall(r'\{"([a-z]\w+)", \d, \w+(?!\w|, INTERNAL)', table))
    names |= set(re.findall(r'"def (\w+)', table))
    assert len(names) > 50
    assert {name for name in names if not re.search(rf"`{name}[`(]", REFERENCE)} == set()


@slow
@each_float
def test_layer_norm(gallery, device, dtype):
    def reference(x, *affine):
        return F.layer_norm(x, SHAPE[-1:], *affine)

    x, weight, bias = normal(dtype) + 3, normal(dtype, SHAPE[-1:]), normal(dtype, SHAPE[-1:])
    assert_agree(gallery.layer_norm, reference, device, x, weight, bias)
    assert_agree(gallery.layer_norm, reference, device, x, weight)


@slow
@each_float
def test_add_rms_norm(gallery, device, dtype):
    def reference(x, skip, weight):
        total = x + skip
        total = total + (total.to(dtype).double() - total).detach()
        return F.rms_norm(total, SHAPE[-1:], weight, 1e-6), total

    inputs = normal(dtype), normal(dtype), normal(dtype, SHAPE[-1:])
    assert_agree(gallery.add_rms_norm, reference, device, *inputs)


@slow
@each_float
def test_modulated_norm(gallery, device, dtype):
    def reference(x, scale):
        return F.rms_norm(x, SHAPE[-1:], eps=1e-6) * (1 + scale)

    inputs = normal(dtype), normal(dtype, (SHAPE[0], 1, SHAPE[2]))
    assert_agree(gallery.modulated_norm, reference, device, *inputs)


@slow
@each_float
@pytest.mark.parametrize("offset", [0, 1000])
def test_softmax(gallery, device, dtype, offset):
    x = normal(dtype) + offset
    assert_agree(lambda x: gallery.softmax(x, 2), lambda x: (x / 2).softmax(-1), device, x)


@slow
@each_float
def test_masked_softmax(gallery, device, dtype):
    def reference(x, visible):
        return x.masked_fill(~visible, -1e300).softmax(-1) * visible

    visible = torch.rand(SHAPE[1:]) < 0.5
    visible[2] = False
    assert_agree(gallery.masked_softmax, reference, device, normal(dtype), visible)


@slow
@each_float
@pytest.mark.parametrize(("smoothing", "label_dtype"), [(0, torch.int64), (0.1, torch.int32)])
def test_cross_entropy(gallery, device, dtype, smoothing, label_dtype):
    def op(logits, label):
        return gallery.cross_entropy(logits, label, smoothing=smoothing)

    def reference(logits, label):  # along any dim but the last, PyTorch's is 60 units off
        flat = logits.flatten(0, 1), label.flatten().long()
        return F.cross_entropy(*flat, reduction="none", label_smoothing=smoothing).view(label.shape)

    logits, label = 4 * normal(dtype), torch.randint(1, SHAPE[-1], SHAPE[:-1], dtype=label_dtype)
    label[1, 1] = -100
    if not smoothing:
        logits[..., 0] = -torch.inf  # a token that is ruled out
    assert_agree(op, reference, device, logits, label)


@slow
@each_float
def test_distillation_loss(gallery, device, dtype):
    teacher = normal(dtype)
    teacher[..., 0] = -torch.inf

    def op(student):
        return gallery.distillation_loss(student, teacher.to(device))

    def reference(student):
        return F.kl_div(
            student.log_softmax(-1), teacher.double().softmax(-1), reduction="none"
        ).sum(-1)

    assert_agree(op, reference, device, normal(dtype))


@slow
@each_float
@pytest.mark.parametrize("seed", [7, -(2**40)])
def test_dropout(gallery, device, dtype, seed):
    kept = torch.from_numpy(uniform(seed, np.prod(SHAPE)) >= 0.25).view(SHAPE)
    x = normal(dtype, SHAPE[::-1]).permute(2, 1, 0)  # whose layout must not move the numbers
    inputs = x, torch.tensor(seed)
    assert_agree(
        lambda *a: gallery.dropout(*a, 0.25), lambda x, _: x * kept / 0.75, device, *inputs
    )


def assert_quantizes(op, device, dtype, largest_code, rounded):
    x = normal(dtype)
    x[0, 0] = 0
    q, scale = op(x.to(device).requires_grad_())
    assert not scale.requires_grad
    wanted_scale = x.double().abs().amax(-1).clamp(min=1e-12) / largest_code
    torch.testing.assert_close(scale.double().cpu(), wanted_scale, rtol=2**-23, atol=0)

    # A quotient within a few float32 units of a tie may round to either side.
    exact = x.double() / wanted_scale[..., None]
    sides = [rounded(exact * (1 + nudge)).double() for nudge in (-(2**-22), 2**-22)]
    assert ((q.cpu().double() == sides[0]) | (q.cpu().double() == sides[1])).all()


@slow
@each_float
def test_quantize_fp8(gallery, device, dtype):
    assert_quantizes(gallery.quantize_fp8, device, dtype, 448, lambda x: x.to(torch.float8_e4m3fn))


@slow
@each_float
def test_quantize_int8(gallery, device, dtype):
    assert_quantizes(gallery.quantize_int8, device, dtype, 127, torch.round)


@slow
@each_float
def test_adamw(gallery, device, dtype):
    p = normal(dtype).to(device)
    m, v = torch.zeros(2, *SHAPE, device=device)
    exact = p.double().cpu().clone()
    optimizer = torch.optim.AdamW([exact], lr=0.1)
    for step in (1, 2, 3):
        grad = normal(dtype)
        exact.copy_(p)  # so that each step is judged without the rounding of those before
        exact.grad = grad.double()
        optimizer.step()
        assert gallery.adamw(p, m, v, grad.to(device), step, lr=0.1) is None
        assert_near(p, exact)
        assert_near(m, optimizer.state[exact]["exp_avg"])
        assert_near(v, optimizer.state[exact]["exp_avg_sq"])
