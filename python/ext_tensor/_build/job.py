"""The commands of one build. nvcc runs its steps through a shell, so it gets only paths of ours."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from .._paths import get_library_dir
from . import options, settings, toolchain
from .advice import with_advice
from .recipe import Recipe, code_of


@contextmanager
def workspace(recipe: Recipe, verbose: bool = False) -> Iterator["Job"]:
    root = os.path.realpath(tempfile.gettempdir())
    root = root if re.fullmatch(r"[\w./+-]+", root, re.ASCII) else os.path.realpath("/tmp")
    with tempfile.TemporaryDirectory(prefix="ext_tensor-", dir=root) as work:
        yield Job(recipe, Path(work), verbose)


class Job:
    """A `stem` is a path in the work folder that one step has to itself, to name files by."""

    def __init__(self, recipe: Recipe, work: Path, verbose: bool) -> None:
        self.recipe, self.work, self.verbose = recipe, work, verbose
        self.linker = recipe.compilers["c++" if "c++" in recipe.compilers else "c"]
        self._aliases: dict[str, str] = {}  # the user's files, by the links that nvcc sees

    def output_of(self, command: list[str]) -> tuple[bytes, bytes]:
        """What the command printed as its result, and as remarks. If it fails, this raises."""
        if self.verbose:
            print(shlex.join(command), file=sys.stderr)
        # Not pipes: a process that another thread forks meanwhile would keep those open.
        with (
            tempfile.TemporaryFile(dir=self.work) as out,
            tempfile.TemporaryFile(dir=self.work) as err,
        ):
            environment = os.environ | {"TMPDIR": str(self.work)}
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment
            )
            result, remarks = (
                os.pread(f.fileno(), os.fstat(f.fileno()).st_size, 0) for f in (out, err)
            )
        for alias, path in list(self._aliases.items()):
            remarks = remarks.replace(os.fsencode(alias), os.fsencode(path))
        if status != 0:
            failure = (remarks or result).decode(errors="replace").rstrip()
            failure = failure or f"{command[0]} ended with status {status}"
            raise RuntimeError(f"can't build {self.recipe.name}:\n{with_advice(failure)}")
        return result, remarks

    @cached_property
    def formulas(self) -> list[Path]:
        """The stem of the .h, .c and .cu files that each .op file has been compiled to."""
        paths = [path for path, language in self.recipe.sources if language == "formula"]
        stems = [self.work / f"formulas{number}" for number in range(len(paths))]
        for path, stem in zip(paths, stems, strict=True):
            self.output_of(formula_command(path, stem))
        return stems

    def host_units(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each compilation of a C or C++ file: its path, its language and its further flags."""
        yield from ((f"{stem}.c", "c", []) for stem in self.formulas)
        for path, language in self.recipe.sources:
            if language in ("c", "c++"):
                is_per_isa = settings.pattern("per_isa_source_pattern").search(code_of(path))
                for isa_flags in toolchain.flags_of_each_isa() if is_per_isa else [[]]:
                    yield path, language, isa_flags

    def host_command(self, path: str, language: str, extra: list[str]) -> list[str]:
        own = toolchain.C_FLAGS if language == "c" else toolchain.CXX_FLAGS
        flags = [*self.recipe.host_flags, *own, *options.for_compiler(self.recipe.flags), *extra]
        return [*self.recipe.compilers[language], *flags, "-x", language, path]

    def cuda_file_command(self, path: str, stem: Path) -> list[str]:
        flags, headers = options.for_nvcc_host(self.recipe.flags)
        text = ""
        for number, file in enumerate([*headers, path]):
            name = str(Path(file).absolute()) if os.path.isfile(file) else file
            # Such a name is too much for #include or PTX.
            if os.path.isabs(name) and re.search(r'[^ -~]|["\\]', name):
                link = f"{stem}-{number}-alias"
                os.symlink(name, link)
                flags = ["-iquote", os.path.dirname(name), *flags]
                self._aliases[link], name = name, link
            text += f'#include "{name}"\n'
        return self.cuda_command(text, flags, stem)

    def cuda_command(self, text: str, flags: list[str], stem: Path) -> list[str]:
        """Compiles the text into `<stem>.o`."""
        stem.with_suffix(".cu").write_bytes(os.fsencode(text))
        host = _in_response_file(stem, [*self.recipe.host_flags, *flags])
        command = [*self.recipe.compilers["cuda"], *self.recipe.cuda_flags, "-Xcompiler", host]
        return [*command, "-c", f"{stem}.cu", "-o", f"{stem}.o"]


def formula_command(path: str, stem: Path) -> list[str]:
    program = os.path.join(get_library_dir(), "ext_tensor", "ext_formula")
    return [program, path, str(stem.parent), stem.name]


def _in_response_file(stem: Path, words: list[str]) -> str:
    """One word that stands for all of them. The compiler reads the file itself, with no shell."""
    escaped = [re.sub(r"""([\s'"\\])""", r"\\\1", word) for word in words]
    stem.with_suffix(".flags").write_bytes(os.fsencode("\n".join(escaped)))
    return f"@{stem.with_suffix('.flags')}"
