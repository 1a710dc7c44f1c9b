"""Runs the tools that a user of the package would, and reads what they make."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).resolve().with_name("op_library")
PIP = [sys.executable, "-m", "pip"]
# Builds here show only that nothing is missing, so they leave out what takes long.
QUICK_BUILD = {"CMAKE_ARGS": "-DEXT_CUDA=OFF -DCMAKE_C_FLAGS_RELEASE=-O0"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"no {program}")


def run(*command, cwd=None, fails=False, **variables):
    """Gives what it printed, or with `fails` its complaint. A variable that is None is unset."""
    environment = os.environ | variables
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (done.returncode != 0) == fails, f"{command}\n{done.stdout}\n{done.stderr}"
    return " ".join(done.stderr.split()) if fails else done.stdout.strip()


def exported_by(library):
    return set(run("nm", "-D", "--defined-only", "--format=just-symbols", library).split())


def dynamic_entries(library, kind):
    """Its NEEDED libraries, or its RUNPATH."""
    return re.findall(rf"\((?:{kind})\).*\[(.*)\]", run("readelf", "--dynamic", library))


def copy_checkout(folder):
    """A repository of the files as they are now, so that uncommitted ones are tested too."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this is not a git checkout")
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    commit = [*author, "commit", "--no-gpg-sign", "-m", "All"]
    for step in (["init", "--initial-branch=main"], ["add", "."], commit):
        run("git", *step, cwd=folder)
    return folder


def write_cmake_project(folder, body):
    folder.mkdir(exist_ok=True)
    start = "cmake_minimum_required(VERSION 3.25)\nproject(outside LANGUAGES C)\n"
    (folder / "CMakeLists.txt").write_text(start + body)
    return folder


def halve_by_hand(folder, cflags, libs):
    """Builds a program and an op library with the compiler alone, and gives half of 2."""
    (folder / "op.c").write_text(
        "#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(halve, (x), x / 2)\n"
    )
    library = ["-shared", '-DEXT_LIBRARY="by_hand"', "op.c", "-o", "op.so"]
    run("cc", *cflags, *library, *libs, cwd=folder)
    run("cc", *cflags, SOURCES / "call_op.c", "-o", "call_op", *libs, cwd=folder)
    return run("./call_op", "op.so", "halve", cwd=folder)


class Venv:
    """A new virtual environment, which sees nothing of the one that runs the tests."""

    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, PYTHONPATH=None)

    def run(self, program, *arguments, **options):
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        command = [self.folder / "bin" / program, *arguments]
        return run(*command, PYTHONPATH=None, PATH=path, **{"cwd": self.folder, **options})
