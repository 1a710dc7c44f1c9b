"""Builds op libraries from source, with the system's compilers and with no CMake.

A call of `build` goes through these modules:

    recipe.py       checks the arguments, and settles the sources, compilers and flags
    fingerprint.py  makes a digest of everything that decides the result
    cache.py        finds the library by that digest, or else has it built and stores it
    compile.py      runs the compilers in parallel, and links

They are helped by job.py (single commands, in a temporary folder), toolchain.py (the compilers and
our flags, which come from settings.py), options.py (the user's flags), gpus.py (this machine's
GPUs) and advice.py (hints on errors). emit.py is for `ext-tensor build --emit`.
"""

import os
import re
from collections.abc import Iterable

from .._library import Library, Path
from .._origin import Origin, load_built
from .._paths import absolute


def build(
    sources: Path | Iterable[Path],
    *,
    name: str | None = None,
    flags: Iterable[str] = (),
    cuda_flags: Iterable[str] = (),
    cuda: bool | None = None,
    verbose: bool = False,
) -> Library:
    """Builds source files into an op library, unless it is in the cache, and loads it.

        lib = ext_tensor.build("norms.op")
        y = lib.rms_norm(x, weight)

    Args:
        sources: A path, or several, of .op, .c, .cpp and .cu files.
        name: The library's name, an identifier. By default it is the first file's stem.
        flags: For the C and C++ compilers, nvcc's host compiler and the linker, so that -D, -I and
            -l work everywhere. Give one word in each entry, as in ["-I", "include"].
        cuda_flags: For nvcc itself, such as -lineinfo.
        cuda: Whether to build GPU kernels. By default it is on if there is a GPU, if a .cu file
            declares an op, or if all sources are .cu files. If it is off, .cu files are left out.
        verbose: Whether to print each command.

    A compiler's error is raised as a RuntimeError, and its warnings become a UserWarning.
    """
    # Imported here, as subprocess and the like would triple the time that importing us takes.
    from .cache import cached_library
    from .recipe import Recipe

    files = [sources] if isinstance(sources, str | bytes | os.PathLike) else list(sources)
    # An iterator could be read only once. A str is left as it is, for the recipe to refuse.
    flags, cuda_flags = (
        each if isinstance(each, str) else list(each) for each in (flags, cuda_flags)
    )
    recipe = Recipe.of(files, name, flags, cuda_flags, cuda)
    options = {
        "name": name,
        "flags": recipe.flags,
        "cuda_flags": list(map(os.fsdecode, cuda_flags)),
        "cuda": cuda,
    }
    origin = Origin(
        name=recipe.name,
        sources=list(map(absolute, files)),
        options=options,
        folder=os.getcwd() if flags or cuda_flags else None,
    )
    return load_built(cached_library(recipe, verbose), origin)


def define(
    text: str, name: str | None = None, *, cuda: bool | None = None, verbose: bool = False
) -> Library:
    """Builds formulas from a string, as `build` does from a .op file, and loads them.

        lib = ext_tensor.define("op twice(x: T[*]) -> (y: T[*]) { y = 2 * x; }")
        y = lib.twice(x)

    `name` is the library's, and is by default that of its first op. Defining that name again
    replaces the library. `cuda` and `verbose` are as for `build`.
    """
    from .cache import cached_source

    if not isinstance(text, str):
        raise TypeError(f"the text is a {type(text).__name__}, but must be a str of formulas")
    if name is None:
        code = re.sub(r"/\*.*?\*/|//[^\r\n]*", " ", text, flags=re.DOTALL)
        first_op = re.search(r"\bop\s+([A-Za-z_]\w*)\s*\(", code, re.ASCII)
        name = first_op[1] if first_op else "formulas"
    source = cached_source("text.op", text.encode(errors="surrogateescape"))
    library = build(source, name=name, cuda=cuda, verbose=verbose)
    library._origin = library._origin._replace(text=text)
    return library
