"""What a library was built from: to tell it from its namesakes, and to build it again."""

import errno
import os
from typing import Any, NamedTuple

from . import _core
from ._library import Library, Path, announce, loaded, open_library


class Origin(NamedTuple):
    name: str
    sources: list[str]
    options: dict[str, Any]  # the keywords of `build`
    folder: str | None  # the working one, if there are flags, which may hold relative paths


def _latest(name: str) -> Library | None:
    return next((each for each in reversed(loaded()) if each.name == name), None)


def _is_another_project(ours: Origin, theirs: Origin) -> bool:
    a, b = (list(map(os.path.realpath, each.sources)) for each in (ours, theirs))
    return a[0] not in b and b[0] not in a


def _note_namesakes(library: Library, origin: Origin) -> None:
    """What is saved names its op by library and op. That is right for an edited file, whose new
    code should run. But if two folders each have an `ops.c` with the op, it is ambiguous."""
    library._origin, library._ambiguities = origin, {}
    for other in loaded() if origin.options["name"] is None else ():
        is_rival = other.name == library.name and other._digest != library._digest
        if is_rival and other._origin and _is_another_project(origin, other._origin):
            for op in set(library.__all__) & set(other.__all__):
                library._ambiguities[op] = (
                    f"{library.name}.{op} may be the op of {other._origin.sources[0]!r} or that of "
                    f"{origin.sources[0]!r}, whose libraries have one name. Give each its own, "
                    "with name= in ext_tensor.build"
                )
    for op, declaration in library._declarations.items():
        _core.set_ambiguity(declaration.handle, library._ambiguities.get(op))


def load_built(path: Path, origin: Origin) -> Library:
    library = open_library(path)
    _note_namesakes(library, origin)
    return announce(library)


def restore(path: str, *fields: Any) -> Library:
    """Unpickles a built library. Pickles hold this function's name and arguments for ever."""
    from ._build import build

    origin = Origin(*fields)
    if os.path.exists(path):
        return load_built(path, origin)
    if all(map(os.path.exists, origin.sources)) and origin.folder in (None, os.getcwd()):
        return build(origin.sources, **origin.options)
    if library := _latest(origin.name):  # it was built as the message below asks
        return library
    given = [f"{key}={value!r}" for key, value in origin.options.items() if value not in (None, [])]
    raise FileNotFoundError(
        errno.ENOENT,
        f"the library {origin.name} is gone from the cache. Build it first, from wherever its "
        f"sources now are: it was ext_tensor.build({', '.join([repr(origin.sources), *given])})"
        + (f" in {origin.folder}" if origin.folder else ""),
        path,
    )
