"""Keeps built libraries. Each recipe has a folder, whose manifest lists what was read."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from pathlib import Path

from .. import _core
from .._paths import cache_dir
from . import toolchain
from .recipe import Recipe

# File times are coarse, so a file that is this fresh could change again and keep its time.
_SETTLED_NS = 2 * 10**9

Stamp = list[int]


def cached_library(recipe: Recipe, verbose: bool) -> Path:
    folder = cache_dir() / f"{recipe.name[:64]}-{_key(recipe)}"
    if library := _find(folder):
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # which the kernel drops if we are killed
        return _find(folder) or _build_into(folder, recipe, verbose)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _stamp(path: str | Path) -> Stamp:
    status = os.stat(path)
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size]


def _key(recipe: Recipe) -> str:
    words = [word for command in recipe.compilers.values() for word in command]  # "ccache gcc"
    if "cuda" in recipe.compilers:
        words.append(os.environ.get("NVCC_CCBIN") or "gcc")  # nvcc's host compiler
    programs = filter(None, map(shutil.which, words))
    own_flags = recipe.flags + recipe.cuda_flags
    facts = [
        recipe,
        _core.__version__,
        [_stamp(program)[1:] for program in programs],
        [os.environ.get(name) for name in toolchain.ENVIRONMENT],
        recipe.has_own_flags and os.getcwd(),  # a flag may name a relative path
        any("native" in flag for flag in own_flags) and os.uname().nodename,
    ]
    return _digest(json.dumps(facts).encode())


def _is_unchanged(path: str | Path, stamp: Stamp | None, digest: str) -> bool:
    return _stamp(path) == stamp or _digest(Path(path).read_bytes()) == digest


def _find(folder: Path) -> Path | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        library: Path = folder / manifest["library"]
        files = [(library, None, manifest["digest"]), *manifest["files"]]
        return library if all(_is_unchanged(*file) for file in files) else None
    except (OSError, ValueError, LookupError, TypeError):  # absent or damaged
        return None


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


def _build_into(folder: Path, recipe: Recipe, verbose: bool) -> Path:
    from .compile import compile_library  # a hit needs none of what that imports

    started = time.time_ns()
    binary, read = compile_library(recipe, verbose)
    library = folder / f"lib{recipe.name[:64]}-{_digest(binary)}.so"
    if not library.exists() or library.read_bytes() != binary:
        _publish(library, binary)

    files = []
    for path in sorted(read):
        try:
            digest, stamp = _digest(Path(path).read_bytes()), _stamp(path)
        except OSError:
            return library
        if started < stamp[0] <= time.time_ns():
            return library  # edited meanwhile, so there is no telling which version was built
        files.append((path, stamp if stamp[0] < started - _SETTLED_NS else None, digest))
    manifest = {"library": library.name, "digest": _digest(binary), "files": files}
    _publish(folder / "manifest.json", json.dumps(manifest).encode())
    return library
