"""Builds op libraries from source."""

import os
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
    """Builds .c, .cpp and .cu files into an op library, unless it is in the cache, and loads it.

    `name` is by default the first file's stem. `flags` go to the C compiler, to nvcc's host
    compiler and to the linker, so -D, -I and -l work everywhere. `cuda_flags` are nvcc's own.
    `cuda` is by default on where there is a GPU, or where a .cu file declares an op; when it is
    off, .cu files are left out. `verbose` prints each command.
    """
    # Imported here, as subprocess and the like would triple the time that importing us takes.
    from .cache import cached_library
    from .recipe import Recipe

    files = [sources] if isinstance(sources, str | bytes | os.PathLike) else list(sources)
    flags, cuda_flags = (each if isinstance(each, str) else list(each) for each in (flags, cuda_flags))
    recipe = Recipe.of(files, name, flags, cuda_flags, cuda)
    options = {"name": name, "flags": recipe.flags, "cuda_flags": list(map(os.fsdecode, cuda_flags)), "cuda": cuda}
    origin = Origin(recipe.name, list(map(absolute, files)), options, os.getcwd() if flags or cuda_flags else None)
    return load_built(cached_library(recipe, verbose), origin)
