"""Remembers what a library was built from. That has two uses:

- A pickled library can be built again if it is gone from the cache: see `restore`.
- Two different libraries of one name can be told from an edit of one: see `_note_name_clashes`.
"""

import errno
import os
import re
from typing import Any, NamedTuple

from . import _core
from ._library import Library, Path, announce, digest_of, loaded, open_library


class Origin(NamedTuple):
    """The arguments of a build. Saved pickles hold these fields, in this order."""

    name: str
    sources: list[str]
    options: dict[str, Any]  # the keywords of `build`
    folder: str | None  # the working directory, if there are flags, which may hold relative paths
    text: str | None = None  # what `define` was given, as its source file is lost with the cache


def _latest_named(name: str) -> Library | None:
    return next((each for each in reversed(loaded()) if each.name == name), None)


def _is_another_project(ours: Origin, theirs: Origin) -> bool:
    """Whether two builds are of different sources, and not of one project that was edited.

    They are if neither has the other's first file, or if each has a file that the other lacks. In
    that last test, a file of the earlier build that is gone from the disk does not count, as it was
    probably renamed.
    """
    a, b = (list(map(os.path.realpath, each.sources)) for each in (ours, theirs))
    if a[0] not in b and b[0] not in a:
        return True
    return bool(set(a) - set(b)) and any(map(os.path.exists, set(b) - set(a)))


def _flags_that_matter(origin: Origin) -> list[str]:
    """All but those that optimise, warn or help a debugger, which leave an op's meaning alone."""
    flags = origin.options["flags"] + origin.options["cuda_flags"]
    return [flag for flag in flags if not re.fullmatch(r"-([OgGm]|W(?!.,)|lineinfo).*", flag)]


def _how_they_differ(ours: Library, theirs: Library) -> str | None:
    """Says how two libraries of one name differ, or gives None if ours is an edit of theirs."""
    a, b = ours._origin, theirs._origin
    if _is_another_project(a, b):
        return f"that of {b.sources} or that of {a.sources}"
    flags, other_flags = _flags_that_matter(a), _flags_that_matter(b)
    if ours._source_digests == theirs._source_digests and flags != other_flags:
        return f"that built with the flags {other_flags} or with {flags}"
    return None


def _note_name_clashes(library: Library, origin: Origin) -> None:
    """Records the library's origin, and marks the ops that its name does not identify.

    A pickle, a bound op or an ONNX file refers to an op by its library's name and its own. That is
    right for an edited file, whose new code should run. But it is ambiguous if two folders each
    have an `ops.c` with that op, or if one file is built with `-DN=1` and with `-DN=2`. A library
    that was given a `name=` is never ambiguous: it takes the name over.
    """
    library._origin, library._ambiguities = origin, {}
    library._source_digests = [digest_of(path) for path in origin.sources if os.path.isfile(path)]
    for other in loaded() if origin.options["name"] is None else ():
        shares_the_name = other.name == library.name and other._digest != library._digest
        if shares_the_name and other._origin and (either := _how_they_differ(library, other)):
            for op in set(library.__all__) & set(other.__all__):
                library._ambiguities[op] = (
                    f"two libraries have one name, so the op {library.name}.{op} may be {either}. "
                    "Give each its own, with name= in ext_tensor.build"
                )
    for op, declaration in library._declarations.items():
        _core.set_ambiguity(declaration.handle, library._ambiguities.get(op))


def load_built(path: Path, origin: Origin) -> Library:
    """As `load`, for a library whose origin is known."""
    library = open_library(path)
    _note_name_clashes(library, origin)
    return announce(library)


def restore(path: str, *fields: Any) -> Library:
    """Unpickles a built library: from its file if that is still there, or else by building it
    again.

    Saved pickles hold this function's module, name and arguments, so those must not change.
    """
    from ._build import build, define

    origin = Origin(*fields)
    if os.path.exists(path):
        return load_built(path, origin)
    if origin.text is not None:
        return define(origin.text, origin.name, cuda=origin.options["cuda"])
    if all(map(os.path.exists, origin.sources)) and origin.folder in (None, os.getcwd()):
        return build(origin.sources, **origin.options)
    if library := _latest_named(origin.name):  # the user has built it, as the error below asks
        return library
    given = [f"{key}={value!r}" for key, value in origin.options.items() if value not in (None, [])]
    raise FileNotFoundError(
        errno.ENOENT,
        f"the library {origin.name} is gone from the cache. Build it first, from wherever its "
        f"sources now are: it was ext_tensor.build({', '.join([repr(origin.sources), *given])})"
        + (f" in {origin.folder}" if origin.folder else ""),
        path,
    )
