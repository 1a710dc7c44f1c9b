"""The cache of built libraries, which any number of processes may use at once.

    <cache>/<name>-<fingerprint>/lib<name>-<digest of the file>.so
    <cache>/<name>-<fingerprint>/lock     held while that library is being built
    <cache>/<name>-unkeyed/               libraries with no sure fingerprint, never looked up
    <cache>/defined/<digest>/text.op      the text that `define` was given

Only builders take the lock. Readers need none, as each file appears by an atomic rename.
"""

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

_lock_descriptors: set[int] = set()  # of the lock files that this process holds, or waits for


def cached_library(recipe: Recipe, verbose: bool) -> Path:
    """The path of the recipe's library, which is built first if the cache lacks it."""
    started = time.time_ns()
    before = fingerprint_of(recipe)
    folder = _folder(recipe, before.digest if before else "unkeyed")
    if before and (library := _find_library(folder)):
        return library
    with _locked(folder):  # Another process may have built it while we waited.
        return (before and _find_library(folder)) or _build_and_store(recipe, before, started, verbose)


def cached_source(name: str, text: bytes) -> Path:
    """The path of a file in the cache that holds the text, for `define` to build from."""
    path = cache_dir() / "defined" / _digest(text) / name
    if not path.exists() or path.read_bytes() != text:
        _write_atomically(path, text)
    return path


def _folder(recipe: Recipe, key: str) -> Path:
    return cache_dir() / f"{recipe.name[:64]}-{key}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _find_library(folder: Path) -> Path | None:
    """Finds an undamaged library: one whose contents match the digest that its name ends in."""
    for library in sorted(folder.glob("lib*.so")):
        with suppress(OSError):
            if library.stem.endswith(_digest(library.read_bytes())):
                return library
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o666)
    _lock_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Linux releases it if this process is killed
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a child has a copy
        _lock_descriptors.discard(descriptor)
        os.close(descriptor)


def _close_inherited_locks() -> None:
    """Otherwise, if a builder were killed, a child that it had forked would keep its locks held."""
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


def _was_edited_since(started: int, recipe: Recipe, before: Fingerprint) -> bool:
    """Whether a file changed during the build, so that the library may not match `before`."""
    after, now = fingerprint_of(recipe), time.time_ns()
    if not after or after.digest != before.digest:
        return True
    # An edit that was undone again leaves the digest as it was, but not the file's change time.
    files = filter(os.path.isfile, after.files_read() | {path for path, _ in recipe.sources})
    return any(started < os.stat(path).st_ctime_ns <= now for path in files)


def _build_and_store(recipe: Recipe, before: Fingerprint | None, started: int, verbose: bool) -> Path:
    from .compile import compile_library  # here, as a cache hit does not need it

    binary = compile_library(recipe, verbose)
    # If we can't be sure what was compiled, the library goes where no later build looks.
    matches_fingerprint = before and not _was_edited_since(started, recipe, before)
    folder = _folder(recipe, before.digest if before and matches_fingerprint else "unkeyed")
    library = folder / f"lib{recipe.name[:64]}-{_digest(binary)}.so"
    if not library.exists() or library.read_bytes() != binary:
        _write_atomically(library, binary)
    return library


def _write_atomically(path: Path, data: bytes) -> None:
    """Writes a temporary file and renames it, so that readers see all of it or none."""
    # If the cache was deleted meanwhile then so was our lock, and another builder may be writing
    # here too. So the folder is made again, and the temporary name is random.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{os.urandom(8).hex()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
