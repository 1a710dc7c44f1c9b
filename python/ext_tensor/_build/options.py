"""Divides the user's `flags` among the tools.

There is one list for all of them, such as ["-I", "include", "-DN=4", "-lz"], but each tool must get
only what it can take.
"""

import re

# A flag whose value is the next word, as in `-I include`.
_TAKES_A_VALUE = re.compile(
    r"-([DIULlTuxz]|i(nclude|macros|quote|system|dirafter|sysroot)|X(linker|preprocessor|assembler))"
)
# A linker's flag, or the path of an object or a library.
_IS_FOR_LINKER = re.compile(
    r"-[lLTz].*|-(u|Xlinker|Wl,.*|rdynamic|fuse-ld=.*|static-lib.*)|[^-@].*\.(a|o|so[.\d]*)", re.S
)


def _grouped(flags: list[str]) -> list[list[str]]:
    """Puts each flag with its value: ["-I", "x", "-g"] gives [["-I", "x"], ["-g"]]."""
    words, options = iter(flags), []
    for word in words:
        if not _TAKES_A_VALUE.fullmatch(word):
            options.append([word])
        elif (value := next(words, None)) is not None:
            options.append([word, value])
        else:
            raise ValueError(f"flags ends with {word}, which needs a value")
    return options


def for_compiler(flags: list[str]) -> list[str]:
    """All but the linker's flags."""
    return [
        w for option in _grouped(flags) if not _IS_FOR_LINKER.fullmatch(option[0]) for w in option
    ]


def for_linker(flags: list[str]) -> list[str]:
    """All but the flags that would change the floating-point mode of a whole process.

    Given -ffast-math and the like, the link adds start-up code that makes any program that loads
    the library flush subnormals to zero, or compute with less precision.
    """
    changes_the_process = r"-f(fast-math|unsafe-math-optimizations)|-m(daz-ftz|pc\d+)"
    kept = [flag for flag in flags if not re.fullmatch(changes_the_process, flag)]
    return ["-O3" if flag == "-Ofast" else flag for flag in kept]


def for_nvcc_host_compiler(flags: list[str]) -> tuple[list[str], list[str]]:
    """Gives the compiler's flags without -include, and the headers that -include names.

    nvcc's host compiler also runs on its own preprocessed output, where -include would bring those
    headers in a second time. So the caller writes an #include for each.
    """
    kept, headers = [], []
    for option in _grouped(for_compiler(flags)):
        if option[0].startswith("-include"):
            headers.append("".join(option).removeprefix("-include"))
        elif not option[0].startswith("-std="):  # nvcc sets the standard itself
            kept += option
    return kept, headers


def without_overridden(defaults: list[str], cuda_flags: list[str]) -> list[str]:
    """The defaults that the user's flags don't set, as nvcc warns of an option given twice."""
    given = {flag.lstrip("-").partition("=")[0] for flag in cuda_flags if flag.startswith("-")}
    return [flag for flag in defaults if flag.lstrip("-").partition("=")[0] not in given]
