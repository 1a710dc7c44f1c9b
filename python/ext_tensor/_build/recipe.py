"""Turns the arguments of `build` into a Recipe, and refuses those that are wrong."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import _library
from .._paths import absolute, get_include, get_library_dir
from . import gpus, options, settings, toolchain

LANGUAGES = {".op": "formula", ".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".cu": "cuda"}
# Refused in cuda_flags, as nvcc hands its arguments to a shell.
_SHELL_CHARACTERS = re.compile(r"""[$`"'\\;&|<>()*?\n]""")


class Recipe(NamedTuple):
    """What to build, and with what: all that decides a library but the contents of its files."""

    name: str
    sources: list[tuple[str, str]]  # each path, and its language
    compilers: dict[str, list[str]]  # each command, by language; "cuda" only if CUDA is on
    cpu_flags: list[str]  # for the C and C++ compilers, and nvcc's host compiler
    cuda_flags: list[str]  # for nvcc itself: ours, and then the user's
    link_flags: list[str]
    flags: list[str]  # the user's, which come last

    @classmethod
    def of(
        cls,
        files: Sequence[_library.Path],
        name: str | None,
        flags: Iterable[str],
        cuda_flags: Iterable[str],
        cuda: bool | None,
    ) -> "Recipe":
        paths = list(dict.fromkeys(absolute(file) for file in files))
        if not paths:
            raise ValueError("there is no source file to build")
        sources = [(path, _language_of(path)) for path in paths]
        name = _checked_name(identifier(Path(paths[0]).stem) if name is None else name)
        flags, cuda_flags = _as_words("flags", flags), _as_words("cuda_flags", cuda_flags)
        if unsafe := next(filter(_SHELL_CHARACTERS.search, cuda_flags), None):
            raise ValueError(
                f"nvcc would hand {unsafe!r} of cuda_flags to a shell; pass -D and -I in flags"
            )

        cuda = _wants_cuda(sources) if cuda is None else cuda
        sources = [source for source in sources if cuda or source[1] != "cuda"]
        if not sources:
            raise ValueError("every source is a .cu file, but cuda is off")
        languages = {language for _, language in sources} | ({"cuda"} if cuda else set())
        if "c++" not in languages or "formula" in languages:
            languages.add("c")  # to link with, and for what formulas become
        languages.discard("formula")
        cpu_flags = [*toolchain.CPU_FLAGS, f"-I{get_include()}", f'-DEXT_LIBRARY="{name}"']
        if cuda:
            defaults = options.without_overridden(toolchain.CUDA_FLAGS, cuda_flags)
            cuda_flags = [*defaults, *toolchain.architecture_flags(), *cuda_flags]
        return cls(
            name,
            sources,
            {language: toolchain.compiler(language) for language in sorted(languages)},
            cpu_flags + ["-DEXT_WITH_CUDA"] * cuda,
            cuda_flags if cuda else [],
            [*toolchain.LINK_FLAGS, f"-L{get_library_dir()}"],
            flags,
        )


def identifier(text: str) -> str:
    """Makes the text into a name that C and Python accept: "my-ops" gives "my_ops"."""
    return re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)


def code_of(path: str) -> str:
    """A source's text without its comments and strings."""
    text = Path(path).read_bytes().decode("latin-1")  # which accepts any bytes
    return settings.pattern("comment_or_string_pattern").sub(" ", text)


def _checked_name(name: str) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"the library's name is {name!r}, but must be an identifier")
    if name == "ext_tensor":
        raise ValueError("the library name 'ext_tensor' is the built-in ops'; choose another")
    return name


def _as_words(argument: str, flags: Iterable[str]) -> list[str]:
    if isinstance(flags, str):
        raise TypeError(f"{argument} is a str, but must be a list with one entry for each word")
    return [os.fsdecode(flag) for flag in flags]


def _language_of(path: str) -> str:
    with open(path, "rb"):  # so that a missing file raises the usual error
        suffix = Path(path).suffix
    if suffix == ".C":
        raise ValueError(f"{path} may be C or C++; rename it to end in .c or .cpp")
    if suffix.lower() not in LANGUAGES:
        raise ValueError(f"{path} is not a source file: it must end in {', '.join(LANGUAGES)}")
    return LANGUAGES[suffix.lower()]


def _wants_cuda(sources: list[tuple[str, str]]) -> bool:
    """The default for `cuda`: on if the library would lack ops without it, or if there is a GPU."""
    cuda_files = [path for path, language in sources if language == "cuda"]
    declares_op = re.compile(r"\bEXT_(OP|POINTWISE|POINTWISE_GRAD)\s*\(", re.ASCII)
    if len(cuda_files) == len(sources) or any(declares_op.search(code_of(f)) for f in cuda_files):
        return True
    has_gpu = bool(gpus.architectures())
    if has_gpu and not toolchain.find_compiler("cuda"):
        warnings.warn(f"building for the CPU alone: {toolchain.MISSING['cuda']}", stacklevel=4)
        return False
    return has_gpu
