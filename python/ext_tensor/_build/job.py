"""Makes and runs the commands of one build, in a temporary work folder.

nvcc passes its arguments on through a shell, where a user's path or flag might be misread. So its
command line has only paths in the work folder: it compiles a small file of ours that includes the
user's, and the response_file compiler's flags are in a response file.
"""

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
    """Gives a Job with a new work folder, whose path needs no quoting in a shell."""
    root = os.path.realpath(tempfile.gettempdir())
    root = root if re.fullmatch(r"[\w./+-]+", root, re.ASCII) else os.path.realpath("/tmp")
    with tempfile.TemporaryDirectory(prefix="ext_tensor-", dir=root) as work:
        yield Job(recipe, Path(work), verbose)


class Job:
    """One recipe and its work folder.

    A `stem` is a path in that folder with no suffix, which one step has to itself. The step names
    its files after it, as in `<stem>.cu` and `<stem>.o`.
    """

    def __init__(self, recipe: Recipe, work: Path, verbose: bool) -> None:
        self.recipe, self.work, self.verbose = recipe, work, verbose
        self.linker = recipe.compilers["c++" if "c++" in recipe.compilers else "c"]
        self._aliases: dict[str, str] = {}  # the user's path for each link that nvcc is given

    def output_of(self, command: list[str]) -> tuple[bytes, bytes]:
        """Runs a command, and gives its stdout and stderr. A failure raises RuntimeError."""
        if self.verbose:
            print(shlex.join(command), file=sys.stderr)
        # Files and not pipes: a child that another thread forks meanwhile would keep a pipe open,
        # and we would wait for its end.
        with (
            tempfile.TemporaryFile(dir=self.work) as out,
            tempfile.TemporaryFile(dir=self.work) as err,
        ):
            environment = os.environ | {"TMPDIR": str(self.work)}
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment
            )
            result, diagnostics = (
                os.pread(f.fileno(), os.fstat(f.fileno()).st_size, 0) for f in (out, err)
            )
        for alias, path in list(self._aliases.items()):
            diagnostics = diagnostics.replace(os.fsencode(alias), os.fsencode(path))
        if status != 0:
            failure = (diagnostics or result).decode(errors="replace").rstrip()
            failure = failure or f"{command[0]} ended with status {status}"
            raise RuntimeError(f"can't build {self.recipe.name}:\n{with_advice(failure)}")
        return result, diagnostics

    @cached_property
    def formulas(self) -> list[Path]:
        """Compiles each .op file, and gives the stem of the .h, .c and .cu files that it became."""
        paths = [path for path, language in self.recipe.sources if language == "formula"]
        stems = [self.work / f"formulas{number}" for number in range(len(paths))]
        for path, stem in zip(paths, stems, strict=True):
            self.output_of(formula_command(path, stem))
        return stems

    def cpu_compilations(self) -> Iterator[tuple[str, str, list[str]]]:
        """The path, language and instruction-set flags of each compilation of a C or C++ file."""
        yield from ((f"{stem}.c", "c", []) for stem in self.formulas)
        for path, language in self.recipe.sources:
            if language in ("c", "c++"):
                is_per_isa = settings.pattern("per_isa_source_pattern").search(code_of(path))
                for isa_flags in toolchain.flags_of_each_isa() if is_per_isa else [[]]:
                    yield path, language, isa_flags

    def cpu_command(self, path: str, language: str, extra: list[str]) -> list[str]:
        """The command for a C or C++ file, to which the caller adds -c or -E."""
        language_flags = toolchain.C_FLAGS if language == "c" else toolchain.CXX_FLAGS
        flags = [*self.recipe.cpu_flags, *language_flags, *options.for_compiler(self.recipe.flags), *extra]
        return [*self.recipe.compilers[language], *flags, "-x", language, path]

    def cuda_file_command(self, path: str, stem: Path) -> list[str]:
        """The command that compiles a user's .cu file into `<stem>.o`."""
        flags, headers = options.for_nvcc_host_compiler(self.recipe.flags)
        text = ""
        for number, file in enumerate([*headers, path]):
            name = str(Path(file).absolute()) if os.path.isfile(file) else file
            # #include or PTX can't hold a quote, a backslash or a character that is not printable
            # ASCII. A file with such a path is included through a symbolic link.
            if os.path.isabs(name) and re.search(r'[^ -~]|["\\]', name):
                link = f"{stem}-{number}-alias"
                os.symlink(name, link)
                flags = ["-iquote", os.path.dirname(name), *flags]
                self._aliases[link], name = name, link
            text += f'#include "{name}"\n'
        return self.cuda_command(text, flags, stem)

    def cuda_command(self, text: str, flags: list[str], stem: Path) -> list[str]:
        """Writes the text to `<stem>.cu`, and gives the command that compiles it to `<stem>.o`."""
        stem.with_suffix(".cu").write_bytes(os.fsencode(text))
        response_file = _in_response_file(stem, [*self.recipe.cpu_flags, *flags])
        command = [*self.recipe.compilers["cuda"], *self.recipe.cuda_flags, "-Xcompiler", response_file]
        return [*command, "-c", f"{stem}.cu", "-o", f"{stem}.o"]


def formula_command(path: str, stem: Path) -> list[str]:
    """The command that turns a .op file into `<stem>.h`, `<stem>.c` and `<stem>.cu`."""
    program = os.path.join(get_library_dir(), "ext_tensor", "ext_formula")
    return [program, path, str(stem.parent), stem.name]


def _in_response_file(stem: Path, words: list[str]) -> str:
    """Writes the words to a file, and gives the `@file` that makes a compiler read them."""
    escaped = [re.sub(r"""([\s'"\\])""", r"\\\1", word) for word in words]
    stem.with_suffix(".flags").write_bytes(os.fsencode("\n".join(escaped)))
    return f"@{stem.with_suffix('.flags')}"
