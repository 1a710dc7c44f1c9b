"""Writes small op libraries, and watches them being built."""

import shlex
import shutil

import ext_tensor as et
import numpy as np
import pytest
from ext_tensor._build import toolchain

from support.paths import LIBRARIES

needs_nvcc = pytest.mark.skipif(not toolchain.find_compiler("cuda"), reason="no nvcc")
needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="no clang")


def build_shipped():
    sources = [LIBRARIES / "shipped.c", LIBRARIES / "shipped_gpu.cu"]
    return et.build(sources, cuda=et.gpu_count() > 0)


def build_square(name, factor, *flags):
    """A build of libraries/rebuilt.c, whose op `square` gives factor * x * x."""
    flags = [f"-DFACTOR={factor}", *flags]
    return et.build(LIBRARIES / "rebuilt.c", name=name, flags=flags, cuda=False)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_answer(path, value, before=""):
    """A source, in any of the languages, whose op `answer` gives the value of an expression."""
    return write(
        path, f"{before}\n#define ANSWER ({value})\n{(LIBRARIES / 'answer.h').read_text()}"
    )


def write_pointwise(path, *lines):
    return write(path, "\n".join(["#include <ext_tensor/pointwise.h>", *lines, ""]))


def answer_of(library):
    return np.from_dlpack(library.answer()).item()


def built_answer(sources, **options):
    return answer_of(et.build(sources, **options))


class Spy:
    """Wraps a compiler, to log each compilation and then run the shell code `after`."""

    def __init__(self, path, program, after=""):
        self.path, self.log = path, path.with_suffix(".log")
        script = f"""#!/bin/sh
case " $* " in
  *" --dryrun "*) ;;
  *" -c "*)
    printf "%s\\n" "$*" >> {shlex.quote(str(self.log))}
    {shlex.quote(program)} "$@" || exit
    {after}
    exit
esac
exec {shlex.quote(program)} "$@"
"""
        write(path, script).chmod(0o755)

    def take_commands(self):
        """The arguments of each compilation since the last time."""
        commands = self.log.read_text().splitlines() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return commands


def spy_on(monkeypatch, folder, variable, after=""):
    program = toolchain.compiler({"CC": "c", "CUDACXX": "cuda"}[variable])[0]
    spy = Spy(folder / f"spy-{variable}", program, after)
    monkeypatch.setenv(variable, str(spy.path))
    return spy
