"""The cache's key: a digest of everything that decides what a build gives.

It would not be enough to watch the files that an earlier build read. That would miss a new header
that hides an old one, a symbolic link that now points elsewhere, or another compiler behind a
wrapper script. So, as in ccache, each source is preprocessed and the output is hashed. With -v, the
compiler also prints its version and the options that it ended up with.
"""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .. import _core
from .._paths import get_include
from . import settings
from .job import Job, workspace
from .recipe import Recipe

# A larger file is too slow to read on each cache hit. Its inode, size and change time stand for it.
_LARGE_BYTES = 1 << 24
# The line marker with which the preprocessor starts each file.
_INCLUDED_FILE = re.compile(rb'^# 1 "([^<].*)"', re.MULTILINE)
# A file that inline assembly embeds, and which the preprocessor therefore does not read.
_ASSEMBLED_FILE = re.compile(rb'\.incbin\s*\\"(.*?)\\"')


class Fingerprint(NamedTuple):
    digest: str
    texts: list[bytes]  # what the tools printed

    def files_read(self) -> set[str]:
        """The sources and headers that the preprocessor read."""
        escaped = {path for text in self.texts for path in _INCLUDED_FILE.findall(text)}
        return {os.fsdecode(path.decode("unicode_escape").encode("latin-1")) for path in escaped}


def fingerprint_of(recipe: Recipe) -> Fingerprint | None:
    """Gives None if a tool fails. The build that follows will then report the error."""
    with workspace(recipe) as job, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            futures = [pool.submit(get_text) for get_text in _text_getters(job)]
            texts = [future.result() for future in futures]
        except RuntimeError:
            return None
    named = [part for flag in recipe.flags + recipe.cuda_flags for part in _paths_in(flag)]
    named += [os.fsdecode(path) for text in texts for path in _ASSEMBLED_FILE.findall(text)]
    facts = [recipe, settings.VALUES, _core.__version__, os.environ.get("LD_RUN_PATH"), _contents_digests(named)]
    digest = hashlib.sha256(json.dumps(facts).encode())
    for text in texts:
        digest.update(text)
    return Fingerprint(digest.hexdigest()[:20], texts)


def _text_getters(job: Job) -> Iterator[Callable[[], bytes]]:
    """Yields a function for each text that goes into the digest. They can run in parallel."""
    for path, language, isa_flags in job.cpu_compilations():
        yield partial(
            _stable_output, job, [*job.cpu_command(path, language, isa_flags), "-E", "-dD", "-v"]
        )
    if job.recipe.flags:
        yield partial(_linked_files, job)
    if "cuda" not in job.recipe.compilers:
        return
    cuda_files = [path for path, language in job.recipe.sources if language == "cuda"]
    for number, path in enumerate(cuda_files):
        steps = _nvcc_steps(job, job.cuda_file_command(path, job.work / f"cuda{number}"))
        yield partial(_without_temporaries, job, steps)
        yield from (partial(_stable_output, job, command) for command in _preprocessor_commands(steps))
    yield from (stem.with_suffix(".cu").read_bytes for stem in job.formulas)
    if job.formulas or not cuda_files:
        yield partial(_gpu_toolchain, job)


def _without_temporaries(job: Job, text: bytes) -> bytes:
    """Removes the paths in the work folder, and the names of nvcc's temporary files."""
    # Two searches, as a pattern that starts with fixed text goes through CUDA's headers far faster.
    for start in os.fsencode(job.work), b"tmpxft_":
        text = re.sub(re.escape(start) + rb"[\w./-]*", b"", text)
    return text


def _stable_output(job: Job, command: list[str]) -> bytes:
    """All that a command prints, without the names that differ from one build to the next."""
    return _without_temporaries(job, b"".join(job.output_of(command)))


def _nvcc_steps(job: Job, command: list[str]) -> bytes:
    """The commands that nvcc would run for this one."""
    return b"".join(job.output_of([*command, "--dryrun"]))


def _preprocessor_commands(steps: bytes) -> list[list[str]]:
    """Those among nvcc's steps: one for the CPU, and one for each GPU architecture."""
    lines = re.findall(r'^#\$ ([^=\n]* .*-D__CUDACC__ .*) -o "[^"]*" *$', os.fsdecode(steps), re.M)
    commands = [words for words in map(shlex.split, lines) if "-E" in words]
    # CUDA's headers are large, and GCC goes through them three times as fast with
    # -fdirectives-only, which leaves macros unexpanded.
    return [[*c, "-v", "-dD" if "clang" in c[0] else "-fdirectives-only"] for c in commands]


def _gpu_toolchain(job: Job) -> bytes:
    """Describes nvcc, its host compiler and our headers.

    For pointwise lines and formulas, that is enough. Besides our headers, nvcc gets only text that
    is in the digest already, so its slow preprocessing can be skipped.
    """
    steps = _nvcc_steps(job, job.cuda_command("", [], job.work / "lines"))
    host_compiler = _preprocessor_commands(steps)[0][0]
    headers = _contents_digests(sorted(map(str, Path(get_include()).rglob("*h"))))
    version = _stable_output(job, [host_compiler, "--version"])
    return _without_temporaries(job, steps) + version + json.dumps(headers).encode()


def _linked_files(job: Job) -> bytes:
    """Describes the objects and libraries that the user's flags bring in, from a trial link."""
    command = [*job.linker, "-shared", *job.recipe.flags, "-Wl,--trace,-v"]
    found, _ = job.output_of([*command, *settings.words("op_system_libraries"), "-o", str(job.work / "probe.so")])
    lines = os.fsdecode(_without_temporaries(job, found)).splitlines()
    paths = sorted({re.sub(r"\(.*\)$", "", line) for line in lines})  # libx.a(y.o) gives libx.a
    return json.dumps([paths, _contents_digests(paths)]).encode()


def _paths_in(flag: str) -> list[str]:
    """Whatever may be a path in `@flags`, `-Tscript`, `-Wl,--version-script=names` and the like."""
    return [re.sub(r"^(@|-T)", "", part) for part in [flag, *re.split(r"[,=]", flag)]]


def _contents_digests(paths: list[str]) -> list[object]:
    """For each path that is a file, a value that changes whenever its contents do."""
    def digest(path: str) -> object:
        status = os.stat(path)
        if status.st_size > _LARGE_BYTES:
            return status.st_ino, status.st_size, status.st_ctime_ns
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    return [digest(path) for path in paths if os.path.isfile(path)]
