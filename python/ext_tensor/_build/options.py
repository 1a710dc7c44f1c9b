"""Sorts the user's flags among the steps of a build."""

import re

_TAKES_A_VALUE = re.compile(
    r"-([DIULlTuxz]|i(nclude|macros|quote|system|dirafter|sysroot)|X(linker|preprocessor|assembler))"
)
_IS_FOR_LINKER = re.compile(
    r"-[lLTz].*|-(u|Xlinker|Wl,.*|rdynamic|fuse-ld=.*|static-lib.*)|[^-@].*\.(a|o|so[.\d]*)", re.S
)


def _options(flags: list[str]) -> list[list[str]]:
    """Each flag, with its value if that is the next word."""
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
    return [
        w for option in _options(flags) if not _IS_FOR_LINKER.fullmatch(option[0]) for w in option
    ]


def for_linker(flags: list[str]) -> list[str]:
    """These would link in code that makes a whole program flush subnormals, or compute coarsely."""
    changes_the_process = r"-f(fast-math|unsafe-math-optimizations)|-m(daz-ftz|pc\d+)"
    kept = [flag for flag in flags if not re.fullmatch(changes_the_process, flag)]
    return ["-O3" if flag == "-Ofast" else flag for flag in kept]


def for_nvcc_host(flags: list[str]) -> tuple[list[str], list[str]]:
    """The flags, and apart from them the headers that -include names.

    nvcc's host compiler also runs on its own output, where it would include those a second time.
    """
    kept, headers = [], []
    for option in _options(for_compiler(flags)):
        if option[0].startswith("-include"):
            headers.append("".join(option).removeprefix("-include"))
        elif not option[0].startswith("-std="):  # nvcc sets the standard itself
            kept += option
    return kept, headers


def less_overridden(defaults: list[str], cuda_flags: list[str]) -> list[str]:
    """nvcc warns of an option that is given twice."""
    given = {flag.lstrip("-").partition("=")[0] for flag in cuda_flags if flag.startswith("-")}
    return [flag for flag in defaults if flag.lstrip("-").partition("=")[0] not in given]
