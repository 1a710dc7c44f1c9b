"""Runs the compilers. nvcc runs its steps through a shell, so it is given only paths of ours."""

import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import dependencies, options, toolchain
from .advice import with_advice
from .recipe import Recipe, code_of

# What EXT_POINTWISE leaves in the preprocessor's output: a line number, a file, and the text.
_POINTWISE_LINE = re.compile(r'@\s*ext_pointwise\s+(\d+)\s+("(?:[^"\\]|\\.)*")([^@]*)@')
# For a file that defines its kernels as EXT_ISA_NAME; see ext_tensor/isa.h.
_X86_VARIANTS = [
    ["-march=x86-64"],
    ["-march=x86-64-v3"],
    ["-march=x86-64-v4", "-mprefer-vector-width=512"],
]


class Compiled(NamedTuple):
    object_file: str
    read: set[str]
    is_cuda: bool = False


Step = Callable[[Path], Compiled | None]


def compile_library(recipe: Recipe, verbose: bool) -> tuple[bytes, set[str]]:
    """The library's bytes, and the files that went into it."""
    root = os.path.realpath(tempfile.gettempdir())
    root = root if re.fullmatch(r"[\w./+-]+", root, re.ASCII) else os.path.realpath("/tmp")
    with tempfile.TemporaryDirectory(prefix="ext_tensor-", dir=root) as work:
        job = _Job(recipe, Path(work), verbose)
        compiled = job.compile()
        binary, linked = job.link(compiled)
    if job.remarks:
        warnings.warn("\n".join(dict.fromkeys(job.remarks)), stacklevel=5)
    read = linked.union(*(each.read for each in compiled), job.aliases.values())
    return binary, {path for path in read if not path.startswith(work + "/")}


class _Job:
    """Each step takes a stem, which is its own to name files by."""

    def __init__(self, recipe: Recipe, work: Path, verbose: bool) -> None:
        self.recipe, self.work, self.verbose = recipe, work, verbose
        self.remarks: list[str] = []
        self.aliases: dict[str, str] = {}  # the user's files, by the links that nvcc sees

    def steps(self) -> list[Step]:
        """nvcc's come first, as they take longest."""
        on_gpu: list[Step] = []
        on_cpu: list[Step] = []
        for path, language in self.recipe.sources:
            if language == "cuda":
                on_gpu.append(partial(self.compile_cuda_file, path))
                continue
            if "cuda" in self.recipe.compilers:
                on_gpu.append(partial(self.compile_pointwise_lines, path, language))
            per_isa = platform.machine() == "x86_64" and b"EXT_ISA_NAME" in code_of(path)
            for variant in _X86_VARIANTS if per_isa else [[]]:
                on_cpu.append(partial(self.compile_host_file, path, language, variant))
        return on_gpu + on_cpu

    def compile(self) -> list[Compiled]:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            futures = [pool.submit(step, self.work / str(i)) for i, step in enumerate(self.steps())]
            # A mistake in a C file's pointwise line is the C compiler's to report, not nvcc's.
            results = [future.result() for future in reversed(futures)]
        finally:
            pool.shutdown(cancel_futures=True)
        return [each for each in reversed(results) if each]

    def run(self, command: list[str]) -> str:
        """Gives what the command printed as its result, and keeps or raises the rest."""
        if self.verbose:
            print(shlex.join(command), file=sys.stderr)
        environment = os.environ | {"TMPDIR": str(self.work)}
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment
        )
        result, remarks = os.fsdecode(done.stdout), done.stderr.decode(errors="replace").rstrip()
        for alias, path in list(self.aliases.items()):
            remarks = remarks.replace(alias, path)
        if done.returncode != 0:
            failure = remarks or result or f"{command[0]} ended with status {done.returncode}"
            raise RuntimeError(f"can't build {self.recipe.name}:\n{with_advice(failure)}")
        if remarks:
            self.remarks.append(remarks)
        return result

    def host_command(self, path: str, language: str, extra: list[str]) -> list[str]:
        own = toolchain.C_FLAGS if language == "c" else toolchain.CXX_FLAGS
        flags = [*self.recipe.host_flags, *own, *options.for_compiler(self.recipe.flags), *extra]
        return [*self.recipe.compilers[language], *flags, "-x", language, path]

    def compile_host_file(
        self, path: str, language: str, variant: list[str], stem: Path
    ) -> Compiled:
        command = self.host_command(path, language, variant)
        self.run([*command, "-c", "-o", f"{stem}.o", "-MD", "-MF", f"{stem}.d"])
        return Compiled(f"{stem}.o", {path, *dependencies.of_rule(stem.with_suffix(".d"))})

    def compile_pointwise_lines(self, path: str, language: str, stem: Path) -> Compiled | None:
        listing = ["-E", "-P", "-w", "-DEXT_LIST_POINTWISE"]
        found = _POINTWISE_LINE.findall(self.run(self.host_command(path, language, listing)))
        lines = "".join(f"#line {number} {file}\n{line}\n" for number, file, line in found)
        # The user's flags have done their work on these lines, and may be for C alone.
        text = f"#include <ext_tensor/pointwise.h>\n{lines}"
        return self.compile_cuda(text, [], stem) if found else None

    def compile_cuda_file(self, path: str, stem: Path) -> Compiled:
        flags, headers = options.for_nvcc_host(self.recipe.flags)
        text = ""
        for number, file in enumerate([*headers, path]):
            name = str(Path(file).absolute()) if os.path.isfile(file) else file
            if os.path.isabs(name) and re.search(
                r'[^ -~]|["\\]', name
            ):  # too much for #include or PTX
                link = f"{stem}-{number}-alias"
                os.symlink(name, link)
                flags = ["-iquote", os.path.dirname(name), *flags]
                self.aliases[link], name = name, link
            text += f'#include "{name}"\n'
        return self.compile_cuda(text, flags, stem)

    def compile_cuda(self, text: str, flags: list[str], stem: Path) -> Compiled:
        stem.with_suffix(".cu").write_bytes(os.fsencode(text))
        host = _in_response_file(stem, [*self.recipe.host_flags, *flags])
        command = [*self.recipe.compilers["cuda"], *self.recipe.cuda_flags, "-Xcompiler", host]
        self.run(
            [*command, "--keep", f"--keep-dir={self.work}", "-c", f"{stem}.cu", "-o", f"{stem}.o"]
        )
        read = dependencies.of_preprocessed(self.work.glob(f"{stem.name}.*.ii"))
        return Compiled(f"{stem}.o", read, is_cuda=True)

    def link(self, compiled: list[Compiled]) -> tuple[bytes, set[str]]:
        library, objects = self.work / "library.so", [each.object_file for each in compiled]
        linker = self.recipe.compilers["c++" if "c++" in self.recipe.compilers else "c"]
        command = [*linker, *self.recipe.link_flags, *objects, *self.recipe.flags]
        if any(each.is_cuda for each in compiled):
            command += self.cuda_runtime()
        trace = self.run([*command, "-lext_tensor", "-lm", "-Wl,--trace", "-o", str(library)])
        return library.read_bytes(), dependencies.of_link(trace)

    def cuda_runtime(self) -> list[str]:
        """Only nvcc knows where it is, and names the folders among the steps that it would run."""
        command = [*self.recipe.compilers["cuda"], "--dryrun", "-shared", "none.o"]
        environment = os.environ | {"TMPDIR": str(self.work)}
        steps = os.fsdecode(subprocess.run(command, capture_output=True, env=environment).stderr)
        folders = shlex.split(" ".join(re.findall(r"^#\$ LIBRARIES=(.*)", steps, re.MULTILINE)))
        return [*folders, "-lcudart_static", "-lstdc++", "-lrt", "-lpthread", "-ldl"]


def _in_response_file(stem: Path, words: list[str]) -> str:
    """One word that stands for all of them. The compiler reads the file itself, with no shell."""
    escaped = [re.sub(r"""([\s'"\\])""", r"\\\1", word) for word in words]
    stem.with_suffix(".flags").write_bytes(os.fsencode("\n".join(escaped)))
    return f"@{stem.with_suffix('.flags')}"
