"""Keeps built libraries, each in a folder that is named after its fingerprint."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._paths import cache_dir
from .fingerprint import Fingerprint, fingerprint_of
from .recipe import Recipe

_locks: set[int] = set()  # the descriptors of those that this process holds, or waits for


def cached_library(recipe: Recipe, verbose: bool) -> Path:
    started = time.time_ns()
    before = fingerprint_of(recipe)
    folder = _folder(recipe, before.digest if before else "unkeyed")
    if before and (library := _find(folder)):
        return library
    with _locked(folder):
        return (before and _find(folder)) or _build(recipe, before, started, verbose)


def cached_source(name: str, text: bytes) -> Path:
    """A file with the text, for a build that was given none."""
    path = cache_dir() / "defined" / _digest(text) / name
    if not path.exists() or path.read_bytes() != text:
        _publish(path, text)
    return path


def _folder(recipe: Recipe, key: str) -> Path:
    return cache_dir() / f"{recipe.name[:64]}-{key}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _find(folder: Path) -> Path | None:
    """A library's name ends in its digest, which a damaged one does not match."""
    for library in sorted(folder.glob("lib*.so")):
        with suppress(OSError):
            if library.stem.endswith(_digest(library.read_bytes())):
                return library
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o666)
    _locks.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # which the kernel drops if we are killed
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # for any copy of the descriptor too
        _locks.discard(descriptor)
        os.close(descriptor)


def _close_inherited_locks() -> None:
    """A forked child would else hold them for as long as it lives, should its parent be killed."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


def _was_edited_since(started: int, recipe: Recipe, before: Fingerprint) -> bool:
    after, now = fingerprint_of(recipe), time.time_ns()
    if not after or after.digest != before.digest:
        return True
    # An edit may have been undone again.
    files = filter(os.path.isfile, after.files_read() | {path for path, _ in recipe.sources})
    return any(started < os.stat(path).st_ctime_ns <= now for path in files)


def _build(recipe: Recipe, before: Fingerprint | None, started: int, verbose: bool) -> Path:
    from .compile import compile_library  # which a hit does not need

    binary = compile_library(recipe, verbose)
    # If there is no telling what was built, it goes where no later build looks.
    is_known = before and not _was_edited_since(started, recipe, before)
    folder = _folder(recipe, before.digest if before and is_known else "unkeyed")
    library = folder / f"lib{recipe.name[:64]}-{_digest(binary)}.so"
    if not library.exists() or library.read_bytes() != binary:
        _publish(library, binary)
    return library


def _publish(path: Path, data: bytes) -> None:
    """Readers, who take no lock, see all of it or none."""
    # If the cache was deleted meanwhile then so was our lock, and another builder may be here.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{os.urandom(8).hex()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
