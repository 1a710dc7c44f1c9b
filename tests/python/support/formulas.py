"""Builds formulas for tests, or runs the formula compiler alone."""

import hashlib
import re
import subprocess
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ext_tensor as et
import torch
from ext_tensor._build.cache import cached_source
from ext_tensor._build.job import formula_command

STRICT_FLAGS = ["-Wextra", "-Wshadow"]  # on top of et.build's -Wall


def build_formulas(text: str | bytes, *, optimised: bool = False, **options: Any) -> et.Library:
    """A library that must build with no warning.

    Unless it is `optimised`, its CPU code has no vector loops, and builds five times as fast.
    """
    data = text if isinstance(text, bytes) else text.encode()
    name = f"formulas_{hashlib.sha256(data).hexdigest()[:8]}"
    flags = STRICT_FLAGS + ["-O0"] * (not optimised)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return et.build(cached_source("f.op", data), name=name, flags=flags, **options)


class FormulaFile:
    """Collects a test module's formulas, so each is written beside its test but all build once."""

    def __init__(self, *, optimised: bool = False) -> None:
        self.text, self.optimised = "", optimised

    @cached_property
    def library(self) -> et.Library:
        return build_formulas(self.text, optimised=self.optimised)

    def add(self, text: str) -> Callable[..., Any]:
        """Gives the op that the text defines."""
        self.text += text + "\n"
        (name,) = re.findall(r"\bop (\w+)", text)
        return lambda *args, **kwargs: getattr(self.library, name)(*args, **kwargs)


def gradients_of(function: Callable[..., Any], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Of the sum of the function's one result."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves).sum(), leaves, materialize_grads=True)


class Compiled(NamedTuple):
    message: str  # empty unless there was a mistake
    stages: str
    c: str
    cuda: str


def compile_formulas(text: str | bytes, folder: Path) -> Compiled:
    """What the compiler says about the file `f.op`, or else writes as `made.h` and so on."""
    (folder / "f.op").write_bytes(text if isinstance(text, bytes) else text.encode())
    command = formula_command("f.op", folder / "made")
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=300, check=False)
    assert done.returncode == (1 if done.stderr else 0), done
    paths = [folder / f"made.{suffix}" for suffix in ("h", "c", "cu")]
    assert [path.exists() for path in paths] == [not done.stderr] * 3
    texts = [path.read_text("ascii") if path.exists() else "" for path in paths]
    return Compiled(done.stderr.decode(errors="replace"), *texts)


def assert_refused_at_mark(text: str, remedy: str, folder: Path) -> None:
    """The § is taken out of the text, and the compiler's message must point at where it stood."""
    before, after = text.split("§")
    *earlier, start = before.split("\n")
    first, shown, caret = compile_formulas(before + after, folder).message.splitlines()
    assert first.startswith(f"f.op:{len(earlier) + 1}:{len(start) + 1}: ")
    assert remedy in first
    assert shown == "  " + start + after.partition("\n")[0]
    assert caret == " " * (2 + len(start)) + "^"
