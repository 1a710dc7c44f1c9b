"""Compiles a recipe's sources in parallel, and links them into a shared library.

    a C or C++ file   goes to its compiler, perhaps once for each instruction set;
                      with CUDA on, its EXT_POINTWISE lines also go to nvcc
    a .cu file        goes to nvcc
    a .op file        becomes a .c and a .cu file, which go to those compilers
"""

import os
import re
import shlex
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import options, settings, toolchain
from .job import Job, workspace
from .recipe import Recipe

# One compilation. It is given a stem (see Job), and writes `<stem>.o` if it has anything to compile.
Step = Callable[[Path], None]


def compile_library(recipe: Recipe, verbose: bool) -> bytes:
    """Gives the contents of the shared library."""
    with workspace(recipe, verbose) as job:
        build = _Build(job)
        binary = build.run()
    if build.diagnostics:  # Each is shown once, as coming from the caller of ext_tensor.build.
        warnings.warn("\n".join(dict.fromkeys(build.diagnostics)), stacklevel=5)
    return binary


class _Build:
    def __init__(self, job: Job) -> None:
        self.job, self.recipe = job, job.recipe
        self.diagnostics: list[str] = []  # the warnings of the tools that succeeded

    def run(self) -> bytes:
        gpu_steps = self.gpu_steps()  # first, as they take longest
        cpu_steps = [partial(self.compile_cpu_file, *each) for each in self.job.cpu_compilations()]
        steps: list[Step] = [*gpu_steps, *cpu_steps]
        stems = [self.job.work / str(number) for number in range(len(steps))]
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            futures = [pool.submit(step, stem) for step, stem in zip(steps, stems, strict=True)]
            # In reverse, so that if a pointwise line fails in both compilers, the error that is
            # raised is the C compiler's and not nvcc's.
            for future in reversed(futures):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        objects = [stem.with_suffix(".o") for stem in stems]
        has_cuda = any(each.exists() for each in objects[: len(gpu_steps)])
        return self.link([str(each) for each in objects if each.exists()], has_cuda)

    def gpu_steps(self) -> list[Step]:
        if "cuda" not in self.recipe.compilers:
            return []
        steps: list[Step] = []
        # nvcc's front end has one thread, so a file's kernels are split into a part for each core.
        for stem in self.job.formulas:
            kernels = stem.with_suffix(".cu").read_text().count("EXT_ROW_KERNEL(")
            parts = min(kernels, len(os.sched_getaffinity(0)))
            steps += [partial(self.compile_formulas, stem, part, parts) for part in range(parts)]
        for path, language in self.recipe.sources:
            if language == "cuda":
                steps.append(partial(self.compile_cuda_file, path))
            elif language != "formula":
                steps.append(partial(self.compile_pointwise_lines, path, language))
        return steps

    def run_tool(self, command: list[str]) -> str:
        """Gives what the command prints, and keeps its warnings."""
        result, diagnostics = self.job.output_of(command)
        if diagnostics.strip():
            self.diagnostics.append(diagnostics.decode(errors="replace").rstrip())
        return os.fsdecode(result)

    def compile_cpu_file(self, path: str, language: str, isa_flags: list[str], stem: Path) -> None:
        self.run_tool([*self.job.cpu_command(path, language, isa_flags), "-c", "-o", f"{stem}.o"])

    def compile_pointwise_lines(self, path: str, language: str, stem: Path) -> None:
        """Extracts a file's EXT_POINTWISE lines for nvcc; build_settings.txt has the method."""
        listing = self.job.cpu_command(path, language, settings.words("pointwise_listing_flags"))
        found = settings.pattern("pointwise_line_pattern").findall(self.run_tool(listing))
        lines = "".join(f"#line {number} {file}\n{code}\n" for number, file, _, code in found)
        # nvcc does not get the user's flags: the lines are preprocessed already, and some of those
        # flags may be for C alone.
        if found:
            text = f"#include <{settings.VALUES['pointwise_header']}>\n{lines}"
            self.run_tool(self.job.cuda_command(text, [], stem))

    def compile_formulas(self, generated: Path, part: int, parts: int, stem: Path) -> None:
        """Compiles share number `part`, out of `parts`, of the kernels in `<generated>.cu`."""
        text = f"#define EXT_FORMULA_PART {part}\n#define EXT_FORMULA_PARTS {parts}\n"
        self.run_tool(self.job.cuda_command(f'{text}#include "{generated}.cu"\n', [], stem))

    def compile_cuda_file(self, path: str, stem: Path) -> None:
        self.run_tool(self.job.cuda_file_command(path, stem))

    def link(self, objects: list[str], has_cuda: bool) -> bytes:
        library, flags = self.job.work / "library.so", options.for_linker(self.recipe.flags)
        command = [*self.job.linker, *self.recipe.link_flags, *objects, *flags]
        command += self.cuda_runtime_flags() if has_cuda else []
        self.run_tool([*command, *toolchain.LIBRARIES, "-o", str(library)])
        return library.read_bytes()

    def cuda_runtime_flags(self) -> list[str]:
        """Links CUDA's static runtime. Only nvcc knows its folder, which a dry run prints."""
        _, steps = self.job.output_of(
            [*self.recipe.compilers["cuda"], "--dryrun", "-shared", "none.o"]
        )
        lines = re.findall(r"^#\$ LIBRARIES=(.*)", os.fsdecode(steps), re.MULTILINE)
        return [
            *shlex.split(" ".join(lines)),
            "-lcudart_static",
            "-lstdc++",
            "-lrt",
            "-lpthread",
            "-ldl",
        ]
