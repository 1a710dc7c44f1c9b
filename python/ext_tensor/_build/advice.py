"""Adds a hint to a failed build's output, for common mistakes whose messages hide the cause."""

import re

_ADVICE_BY_PATTERN = {
    # The output quotes an EXT_POINTWISE line, but never names the header, as it would if the
    # compiler had expanded the macro.
    r"\A(?![\s\S]*ext_tensor/pointwise)[\s\S]*\bEXT_POINTWISE(_GRAD)?\(": (
        "EXT_POINTWISE needs #include <ext_tensor/pointwise.h>."
    ),
    r"\bEXT_POINTWISE(_GRAD)?\(\s*\w+\s*,\s*\w": (
        "The inputs go in parentheses, even one alone: EXT_POINTWISE(twice, (x), 2 * x)."
    ),
    # An undefined reference from constant data, which is where an EXT_OP points to its kernels.
    r"\(\.data\.rel\.ro\S*\): undefined reference": (
        "If that is a kernel, pass the file that defines it too. In a .cu or C++ file it must be "
        'extern "C", and one for the GPU is declared as .gpu = EXT_GPU(kernel).'
    ),
}


def with_advice(failure: str) -> str:
    advice = [hint for pattern, hint in _ADVICE_BY_PATTERN.items() if re.search(pattern, failure)]
    return "\n".join([failure, *advice])
