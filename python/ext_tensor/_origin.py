"""What a library was built from: to tell it from its namesakes, and to build it again."""

import errno
import os
import re
from typing import Any, NamedTuple

from . import _core
from ._library import Library, Path, announce, digest_of, loaded, open_library


class Origin(NamedTuple):
    name: str
    sources: list[str]
    options: dict[str, Any]  # the keywords of `build`
    folder: str | None  # the working one, if there are flags, which may hold relative paths
    text: str | None = None  # what `define` was given, as its file is in the cache too


def _latest(name: str) -> Library | None:
    return next((each for each in reversed(loaded()) if each.name == name), None)


def _is_another_project(ours: Origin, theirs: Origin) -> bool:
    """True if neither has the other's first file, or if each has a file that the other lacks.

    An earlier file that is gone from the disk does not count there, as it was probably renamed.
    """
    a, b = (list(map(os.path.realpath, each.sources)) for each in (ours, theirs))
    if a[0] not in b and b[0] not in a:
        return True
    return bool(set(a) - set(b)) and any(map(os.path.exists, set(b) - set(a)))


def _flags_that_matter(origin: Origin) -> list[str]:
    """All but those that optimise, warn or help a debugger, which leave an op's meaning alone."""
    flags = origin.options["flags"] + origin.options["cuda_flags"]
    return [flag for flag in flags if not re.fullmatch(r"-([OgGm]|W(?!.,)|lineinfo).*", flag)]


def _rivalry(ours: Library, theirs: Library) -> str | None:
    """How two built libraries of one name differ, for a message. None if ours is just an edit."""
    a, b = ours._origin, theirs._origin
    if _is_another_project(a, b):
        return f"that of {b.sources} or that of {a.sources}"
    flags, other_flags = _flags_that_matter(a), _flags_that_matter(b)
    if ours._source_digests == theirs._source_digests and flags != other_flags:
        return f"that built with the flags {other_flags} or with {flags}"
    return None


def _note_namesakes(library: Library, origin: Origin) -> None:
    """What is saved names its op by library and op. That is right for an edited file, whose new
    code should run. But it is ambiguous if two folders each have an `ops.c` with the op, or if one
    file is built with `-DN=1` and with `-DN=2`."""
    library._origin, library._ambiguities = origin, {}
    library._source_digests = [digest_of(path) for path in origin.sources if os.path.isfile(path)]
    for other in loaded() if origin.options["name"] is None else ():
        is_namesake = other.name == library.name and other._digest != library._digest
        if is_namesake and other._origin and (either := _rivalry(library, other)):
            for op in set(library.__all__) & set(other.__all__):
                library._ambiguities[op] = (
                    f"two libraries have one name, so the op {library.name}.{op} may be {either}. "
                    "Give each its own, with name= in ext_tensor.build"
                )
    for op, declaration in library._declarations.items():
        _core.set_ambiguity(declaration.handle, library._ambiguities.get(op))


def load_built(path: Path, origin: Origin) -> Library:
    library = open_library(path)
    _note_namesakes(library, origin)
    return announce(library)


def restore(path: str, *fields: Any) -> Library:
    """Unpickles a built library. Pickles hold this function's name and arguments for ever."""
    from ._build import build, define

    origin = Origin(*fields)
    if os.path.exists(path):
        return load_built(path, origin)
    if origin.text is not None:
        return define(origin.text, origin.name, cuda=origin.options["cuda"])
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
