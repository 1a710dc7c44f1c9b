"""Builds op libraries from source."""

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
    """Builds .op, .c, .cpp and .cu files into an op library, unless it is cached, and loads it.

    `name` is by default the first file's stem. `flags` go to the C compiler, to nvcc's host
    compiler and to the linker, so -D, -I and -l work everywhere. `cuda_flags` are nvcc's own.
    `cuda` is by default on where there is a GPU, or where a .cu file declares an op; when it is
    off, .cu files are left out. `verbose` prints each command.
    """
    # Imported here, as subprocess and the like would triple the time that importing us takes.
    from .cache import cached_library
    from .recipe import Recipe

    files = [sources] if isinstance(sources, str | bytes | os.PathLike) else list(sources)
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
        recipe.name,
        list(map(absolute, files)),
        options,
        os.getcwd() if flags or cuda_flags else None,
    )
    return load_built(cached_library(recipe, verbose), origin)


def define(
    text: str, name: str | None = None, *, cuda: bool | None = None, verbose: bool = False
) -> Library:
    """Builds formulas from a string, as `build` does from a .op file.

    `name` is by default the first op's. Defining it again replaces the library of that name.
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
