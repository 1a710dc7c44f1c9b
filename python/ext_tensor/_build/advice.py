"""Names the cause of the common mistakes on which a compiler or the linker does not."""

import re

_CAUSES = {
    # A compiler quotes the line, and knows the macro if it names the header.
    r"\A(?![\s\S]*ext_tensor/pointwise)[\s\S]*\bEXT_POINTWISE(_GRAD)?\(": (
        "EXT_POINTWISE needs #include <ext_tensor/pointwise.h>."
    ),
    r"\bEXT_POINTWISE(_GRAD)?\(\s*\w+\s*,\s*\w": (
        "The inputs go in parentheses, even one alone: EXT_POINTWISE(twice, (x), 2 * x)."
    ),
    # An op's declaration is the data that refers to its kernels.
    r"\(\.data\.rel\.ro\S*\): undefined reference": (
        "If that is a kernel, pass the file that defines it too. In a .cu or C++ file it must be "
        'extern "C", and one for the GPU is declared as .gpu = EXT_GPU(kernel).'
    ),
}


def with_advice(failure: str) -> str:
    advice = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, failure)]
    return "\n".join([failure, *advice])
