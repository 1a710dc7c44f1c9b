"""The op that docs/paddle.md ports gives what Paddle's own build of it does."""

import numpy as np
import pytest
from support.manual import blocks, page

PAGE = page("paddle.md")
ORIGINAL, BY_HAND, FORMULA = blocks(PAGE, "c|cpp")


def test_the_pages_call_on_paddles_tensors_trains(paddle):
    (code,) = blocks(PAGE, "python")
    exec(code, {})  # it ends with its own assert


@pytest.fixture(scope="module")
def original(paddle, tmp_path_factory):
    from paddle.utils.cpp_extension import load

    folder = tmp_path_factory.mktemp("original")
    (folder / "op.cc").write_text(ORIGINAL)
    sources = [str(folder / "op.cc")]
    return load("original", sources, extra_cxx_cflags=["-O0"], build_directory=str(folder))


@pytest.mark.parametrize(
    ("name", "text"), [("hand.c", BY_HAND), ("formula.op", FORMULA)], ids=["c", "op"]
)
def test_the_port_gives_the_original_s_results_and_gradients(
    paddle, build, original, name, text, tmp_path
):
    (tmp_path / name).write_text(text)
    draw = np.random.default_rng(0).standard_normal
    values = [draw(shape).astype("float32") for shape in [(2, 5, 7), 7]]

    def results_of(library):
        x, bias = (paddle.to_tensor(each, stop_gradient=False) for each in values)
        y = library.bias_leaky(x, bias, 0.25)
        (y * y).sum().backward()
        return [each.numpy() for each in (y, x.grad, bias.grad)]

    for got, want in zip(results_of(build(tmp_path / name)), results_of(original), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
