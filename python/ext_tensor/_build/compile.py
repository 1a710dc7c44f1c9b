"""Runs the compilers. nvcc runs its steps through a shell, so it is shown only paths that we made."""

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

from . import toolchain
from .recipe import SHELL_CHARACTERS, Recipe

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
    read: list[str]
    is_cuda: bool = False


def compile_library(recipe: Recipe, verbose: bool) -> tuple[bytes, set[str]]:
    """The library's bytes, and the files that went into it."""
    root = os.path.realpath(tempfile.gettempdir())
    is_plain = not SHELL_CHARACTERS.search(root) and not re.search(r"[\s,]", root)
    with tempfile.TemporaryDirectory(prefix="ext_tensor-", dir=root if is_plain else "/tmp") as work:
        job = _Job(recipe, Path(work), verbose)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            futures = [pool.submit(step, job.work / str(i)) for i, step in enumerate(job.steps())]
        compiled = [each for future in futures if (each := future.result())]
        binary = job.link(compiled)
    if job.remarks:
        warnings.warn("\n".join(dict.fromkeys(job.remarks)), stacklevel=5)
    read = {path for each in compiled for path in each.read if not path.startswith(work + "/")}
    archives = {os.path.abspath(flag) for flag in recipe.flags if os.path.isfile(flag)}
    return binary, read | archives | {path for path, _ in recipe.sources}


class _Job:
    """Each step takes a stem, which is its own to name files by."""

    def __init__(self, recipe: Recipe, work: Path, verbose: bool) -> None:
        self.recipe, self.work, self.verbose = recipe, work, verbose
        self.remarks: list[str] = []
        self.aliases: dict[str, str] = {}  # the user's .cu files, by the links that nvcc sees

    def steps(self) -> list[Callable[[Path], Compiled | None]]:
        """nvcc's come first, as they take longest."""
        on_gpu: list[Callable[[Path], Compiled | None]] = []
        on_cpu: list[Callable[[Path], Compiled | None]] = []
        for path, language in self.recipe.sources:
            if language == "cuda":
                on_gpu.append(partial(self.compile_cuda_file, path))
                continue
            if "cuda" in self.recipe.compilers:
                on_gpu.append(partial(self.compile_pointwise_lines, path, language))
            per_isa = b"EXT_ISA_NAME(" in Path(path).read_bytes() and platform.machine() == "x86_64"
            for variant in _X86_VARIANTS if per_isa else [[]]:
                on_cpu.append(partial(self.compile_host_file, path, language, variant))
        return on_gpu + on_cpu

    def run(self, command: list[str]) -> str:
        """Gives what the command printed as its result, and keeps or raises the rest."""
        if self.verbose:
            print(shlex.join(command), file=sys.stderr)
        environment = os.environ | {"TMPDIR": str(self.work)}
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
        result, remarks = os.fsdecode(done.stdout), done.stderr.decode(errors="replace").rstrip()
        for alias, path in list(self.aliases.items()):
            remarks = remarks.replace(alias, path)
        if done.returncode != 0:
            failure = remarks or result or f"{command[0]} ended with status {done.returncode}"
            raise RuntimeError(f"can't build {self.recipe.name}:\n{failure}")
        self.remarks += [remarks] * bool(remarks)
        return result

    def host_command(self, path: str, language: str, extra: list[str]) -> list[str]:
        own = toolchain.C_FLAGS if language == "c" else toolchain.CXX_FLAGS
        flags = [*self.recipe.host_flags, *own, *self.compile_flags(), *extra]
        return [*self.recipe.compilers[language], *flags, "-x", language, path]

    def compile_flags(self) -> list[str]:
        """The user's flags, less those that are the linker's alone."""
        return [flag for flag in self.recipe.flags if not re.fullmatch(r"-l.+|-L.+|-Wl,.*|[^-].*\.(a|o|so[.\d]*)", flag)]

    def compile_host_file(self, path: str, language: str, variant: list[str], stem: Path) -> Compiled:
        command = self.host_command(path, language, variant)
        self.run([*command, "-c", "-o", f"{stem}.o", "-MD", "-MF", f"{stem}.d"])
        read = [re.sub(r"\\(#)|\$(\$)", r"\1\2", each) for each in _dependencies(stem)]
        return Compiled(f"{stem}.o", read)

    def compile_pointwise_lines(self, path: str, language: str, stem: Path) -> Compiled | None:
        text = self.run(self.host_command(path, language, ["-E", "-P", "-w", "-DEXT_LIST_POINTWISE"]))
        lines = [f"#line {n} {file}\n{line}\n" for n, file, line in _POINTWISE_LINE.findall(text)]
        if not lines:
            return None
        return self.compile_cuda("#include <ext_tensor/pointwise.h>\n" + "".join(lines), [], stem)

    def compile_cuda_file(self, path: str, stem: Path) -> Compiled:
        link = f"{stem}-source.cu"
        os.symlink(path, link)
        self.aliases[link] = path
        return self.compile_cuda(f'#include "{link}"\n', ["-iquote", os.path.dirname(path)], stem)

    def compile_cuda(self, text: str, extra: list[str], stem: Path) -> Compiled:
        stem.with_suffix(".cu").write_bytes(os.fsencode(text))
        # nvcc sets the host's standard itself.
        own = [flag for flag in self.compile_flags() if not flag.startswith("-std=")]
        host = _in_response_file(stem, [*self.recipe.host_flags, *extra, *own])
        command = [*self.recipe.compilers["cuda"], *self.recipe.cuda_flags, "-Xcompiler", host]
        self.run([*command, "-c", f"{stem}.cu", "-o", f"{stem}.o", "-MD", "-MF", f"{stem}.d"])
        return Compiled(f"{stem}.o", _dependencies(stem), is_cuda=True)

    def link(self, compiled: list[Compiled]) -> bytes:
        library, objects = self.work / "library.so", [each.object_file for each in compiled]
        has_cuda = any(each.is_cuda for each in compiled)
        linker = self.recipe.compilers["c++" if "c++" in self.recipe.compilers else "c"]
        command = [*linker, *self.recipe.link_flags, *objects, *self.recipe.flags]
        command += self.cuda_runtime() if has_cuda else []
        self.run([*command, "-lext_tensor", "-lm", "-o", str(library)])
        return library.read_bytes()

    def cuda_runtime(self) -> list[str]:
        """Only nvcc knows where it is, and names the folders among the steps that it would run."""
        command = [*self.recipe.compilers["cuda"], "--dryrun", "-shared", "none.o"]
        steps = os.fsdecode(subprocess.run(command, capture_output=True).stderr)
        folders = shlex.split("".join(re.findall(r"^#\$ LIBRARIES=(.*)", steps, re.MULTILINE)))
        return [*folders, "-lcudart_static", "-lstdc++", "-lrt", "-lpthread", "-ldl"]


def _in_response_file(stem: Path, words: list[str]) -> str:
    """One word that stands for all of them. The compiler reads the file itself, with no shell."""
    escaped = [re.sub(r"""([\s'"\\])""", r"\\\1", word) for word in words]
    stem.with_suffix(".flags").write_bytes(os.fsencode("\n".join(escaped)))
    return f"@{stem.with_suffix('.flags')}"


def _dependencies(stem: Path) -> list[str]:
    rule = os.fsdecode(stem.with_suffix(".d").read_bytes()).replace("\\\n", " ").partition(":")[2]
    words = re.findall(r"(?:\\[ \t]|[^ \t\n])+", rule)
    return [os.path.join(os.getcwd(), re.sub(r"\\([ \t])", r"\1", word)) for word in words]
