"""Compiles and links a library."""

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

Step = Callable[[Path], None]  # takes a stem, and leaves `<stem>.o` if it has anything to compile


def compile_library(recipe: Recipe, verbose: bool) -> bytes:
    with workspace(recipe, verbose) as job:
        build = _Build(job)
        binary = build.run()
    if build.remarks:
        warnings.warn("\n".join(dict.fromkeys(build.remarks)), stacklevel=5)
    return binary


class _Build:
    def __init__(self, job: Job) -> None:
        self.job, self.recipe = job, job.recipe
        self.remarks: list[str] = []

    def run(self) -> bytes:
        on_gpu = self.gpu_steps()  # first, as they take longest
        steps = on_gpu + [partial(self.compile_host_file, *unit) for unit in self.job.host_units()]
        stems = [self.job.work / str(number) for number in range(len(steps))]
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            futures = [pool.submit(step, stem) for step, stem in zip(steps, stems, strict=True)]
            # A mistake in a C file's pointwise line is the C compiler's to report, not nvcc's.
            for future in reversed(futures):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        objects = [stem.with_suffix(".o") for stem in stems]
        has_cuda = any(each.exists() for each in objects[: len(on_gpu)])
        return self.link([str(each) for each in objects if each.exists()], has_cuda)

    def gpu_steps(self) -> list[Step]:
        if "cuda" not in self.recipe.compilers:
            return []
        steps: list[Step] = []
        for stem in self.job.formulas:  # nvcc's front end has one thread, so each core gets a part
            kernels = stem.with_suffix(".cu").read_text().count("EXT_ROW_KERNEL(")
            parts = min(kernels, len(os.sched_getaffinity(0)))
            steps += [partial(self.compile_formulas, stem, part, parts) for part in range(parts)]
        for path, language in self.recipe.sources:
            if language == "cuda":
                steps.append(partial(self.compile_cuda_file, path))
            elif language != "formula":
                steps.append(partial(self.compile_pointwise_lines, path, language))
        return steps

    def result_of(self, command: list[str]) -> str:
        result, remarks = self.job.output_of(command)
        if remarks.strip():
            self.remarks.append(remarks.decode(errors="replace").rstrip())
        return os.fsdecode(result)

    def compile_host_file(self, path: str, language: str, variant: list[str], stem: Path) -> None:
        self.result_of([*self.job.host_command(path, language, variant), "-c", "-o", f"{stem}.o"])

    def compile_pointwise_lines(self, path: str, language: str, stem: Path) -> None:
        listing = self.job.host_command(path, language, settings.words("pointwise_listing_flags"))
        found = settings.pattern("pointwise_line_pattern").findall(self.result_of(listing))
        lines = "".join(f"#line {number} {file}\n{code}\n" for number, file, _, code in found)
        if found:  # The user's flags have done their work on these lines, and may be for C alone.
            text = f"#include <{settings.VALUES['pointwise_header']}>\n{lines}"
            self.result_of(self.job.cuda_command(text, [], stem))

    def compile_formulas(self, generated: Path, part: int, parts: int, stem: Path) -> None:
        text = f"#define EXT_FORMULA_PART {part}\n#define EXT_FORMULA_PARTS {parts}\n"
        self.result_of(self.job.cuda_command(f'{text}#include "{generated}.cu"\n', [], stem))

    def compile_cuda_file(self, path: str, stem: Path) -> None:
        self.result_of(self.job.cuda_file_command(path, stem))

    def link(self, objects: list[str], has_cuda: bool) -> bytes:
        library, flags = self.job.work / "library.so", options.for_linker(self.recipe.flags)
        command = [*self.job.linker, *self.recipe.link_flags, *objects, *flags]
        command += self.cuda_runtime() if has_cuda else []
        self.result_of([*command, *toolchain.LIBRARIES, "-o", str(library)])
        return library.read_bytes()

    def cuda_runtime(self) -> list[str]:
        """Only nvcc knows where it is, and names the folders among the steps that it would run."""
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
