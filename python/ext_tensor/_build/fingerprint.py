"""A digest of all that decides a build, which the tools themselves are asked for.

A list of the files that an earlier build read would miss a new header that hides an old one, a link
that now points elsewhere, or another compiler behind a wrapper. So each source is preprocessed, as
ccache does, by a compiler that also prints its version and the options that it ended up with.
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

_LARGE_BYTES = 1 << 24  # a file that is too slow to read on each hit, and is known by its times
_ENTERED_FILE = re.compile(rb'^# 1 "([^<].*)"', re.MULTILINE)
_ASSEMBLED_FILE = re.compile(rb'\.incbin\s*\\"(.*?)\\"')


class Fingerprint(NamedTuple):
    digest: str
    texts: list[bytes]  # what the tools printed

    def files_read(self) -> set[str]:
        escaped = {path for text in self.texts for path in _ENTERED_FILE.findall(text)}
        return {os.fsdecode(path.decode("unicode_escape").encode("latin-1")) for path in escaped}


def fingerprint_of(recipe: Recipe) -> Fingerprint | None:
    """None if a tool fails, which a real build will explain."""
    with workspace(recipe) as job, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            futures = [pool.submit(question) for question in _questions(job)]
            texts = [future.result() for future in futures]
        except RuntimeError:
            return None
    named = [part for flag in recipe.flags + recipe.cuda_flags for part in _paths_in(flag)]
    named += [os.fsdecode(path) for text in texts for path in _ASSEMBLED_FILE.findall(text)]
    facts = [recipe, settings.VALUES, _core.__version__, os.environ.get("LD_RUN_PATH"), _identities(named)]
    digest = hashlib.sha256(json.dumps(facts).encode())
    for text in texts:
        digest.update(text)
    return Fingerprint(digest.hexdigest()[:20], texts)


def _questions(job: Job) -> Iterator[Callable[[], bytes]]:
    for path, language, variant in job.host_units():
        yield partial(
            _printed, job, [*job.host_command(path, language, variant), "-E", "-dD", "-v"]
        )
    if job.recipe.flags:
        yield partial(_linked_files, job)
    if "cuda" not in job.recipe.compilers:
        return
    cuda_files = [path for path, language in job.recipe.sources if language == "cuda"]
    for number, path in enumerate(cuda_files):
        steps = _printed(
            job, [*job.cuda_file_command(path, job.work / f"cuda{number}"), "--dryrun"], False
        )
        yield partial(_without_temporaries, job, steps)
        yield from (partial(_printed, job, command) for command in _preprocessing_in(steps))
    yield from (stem.with_suffix(".cu").read_bytes for stem in job.formulas)
    if job.formulas or not cuda_files:
        yield partial(_gpu_toolchain, job)


def _without_temporaries(job: Job, text: bytes) -> bytes:
    """Those in the work folder, and nvcc's, which it also names without their folder."""
    # A pattern for each: one that starts with fixed text goes through CUDA's headers far faster.
    for start in os.fsencode(job.work), b"tmpxft_":
        text = re.sub(re.escape(start) + rb"[\w./-]*", b"", text)
    return text


def _printed(job: Job, command: list[str], clean: bool = True) -> bytes:
    text = b"".join(job.output_of(command))
    return _without_temporaries(job, text) if clean else text


def _preprocessing_in(steps: bytes) -> list[list[str]]:
    """From the steps that nvcc would run: one for the host, and one for each kind of GPU."""
    lines = re.findall(r'^#\$ ([^=\n]* .*-D__CUDACC__ .*) -o "[^"]*" *$', os.fsdecode(steps), re.M)
    commands = [words for words in map(shlex.split, lines) if "-E" in words]
    # CUDA's headers are large, and GCC goes through them three times as fast with this option.
    return [[*c, "-v", "-dD" if "clang" in c[0] else "-fdirectives-only"] for c in commands]


def _gpu_toolchain(job: Job) -> bytes:
    """For pointwise lines and formulas, where nvcc gets only text from above and our headers."""
    steps = _printed(job, [*job.cuda_command("", [], job.work / "lines"), "--dryrun"], False)
    host_compiler = _preprocessing_in(steps)[0][0]
    headers = _identities(sorted(map(str, Path(get_include()).rglob("*h"))))
    version = _printed(job, [host_compiler, "--version"])
    return _without_temporaries(job, steps) + version + json.dumps(headers).encode()


def _linked_files(job: Job) -> bytes:
    """A link of nothing but the user's flags lists the files that they lead to."""
    command = [*job.linker, "-shared", *job.recipe.flags, "-Wl,--trace,-v"]
    found, _ = job.output_of([*command, *settings.words("op_system_libraries"), "-o", str(job.work / "probe.so")])
    lines = os.fsdecode(_without_temporaries(job, found)).splitlines()
    paths = sorted({re.sub(r"\(.*\)$", "", line) for line in lines})  # an archive's member
    return json.dumps([paths, _identities(paths)]).encode()


def _paths_in(flag: str) -> list[str]:
    """Those of `@flags`, `-Tscript`, `-Wl,--version-script=names` and the like."""
    return [re.sub(r"^(@|-T)", "", part) for part in [flag, *re.split(r"[,=]", flag)]]


def _identities(paths: list[str]) -> list[object]:
    def identity(path: str) -> object:
        status = os.stat(path)
        if status.st_size > _LARGE_BYTES:
            return status.st_ino, status.st_size, status.st_ctime_ns
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    return [identity(path) for path in paths if os.path.isfile(path)]
