"""The catalogue's entry for cast."""

from support import reference
from support.catalogue.entry import Entry
from support.random_cases import Case
from support.reference import DTYPES, FORMATS, PARTS

# ---- Random cases ----


def _random_case(draw, for_gradient):
    source, target = draw.choices([*FORMATS, *PARTS] if for_gradient else DTYPES, k=2)
    shape = draw.shape()
    return Case({"x": draw.input(source, shape)}, {"dtype": target}, [draw.output(target, shape)])


# ---- What a random case must give ----


def _cast_to(dtype, operand):
    return reference.cast(operand.values.reshape(-1), dtype).reshape(operand.shape)


def _expected(x, dtype):
    return _cast_to(dtype, x)


def _expected_gradients(x, y_grad, dtype):
    return _cast_to(x.dtype, y_grad)


# ---- The entry ----


ENTRIES = [
    Entry(
        name="cast",
        differentiable=("x",),
        small_calls={"cast": lambda make: (make.leaf(3, 2), make.cast_target)},
        large_calls={"cast": (lambda make: [make.floats(300_007)], {"dtype": "bfloat16"})},
        in_numpy=lambda xp, x, dtype: x.astype(dtype),
        random_case=_random_case,
        expected=_expected,
        expected_gradients=_expected_gradients,
    )
]
