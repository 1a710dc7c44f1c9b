"""`ext-tensor new`: copies the project in _template/, and gives it another name."""

import keyword
import os
import re
import sys
from pathlib import Path

from ._build.recipe import identifier

_TEMPLATE = Path(__file__).with_name("_template")
# The names to replace: that of the template's Python package, and the one that pip knows it by.
_PLACEHOLDER = re.compile("my_ops|my-ops")
# A project of one of these names would replace what it needs, or hide it from its own tests.
_DEPENDENCIES = {"et", "ext-tensor", "np", "numpy", "pip", "pytest", "torch"}
_CMAKE_TARGETS = {"all", "clean", "edit_cache", "help", "install", "preinstall", "rebuild_cache"}


def write_project(path: Path) -> Path:
    """Writes a project into a new or empty folder, whose name becomes the package's."""
    package = identifier(os.path.basename(os.path.abspath(path)))
    distribution = re.sub("_+", "-", package).strip("-").lower()
    if reason := _why_name_is_unusable(package, distribution):
        raise ValueError(f"the package can't be named {package!r}, as {reason}")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} is there already, and is not an empty folder")

    def renamed(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: package if "_" in found[0] else distribution, text)

    for file in _TEMPLATE.rglob("*"):
        relative = file.relative_to(_TEMPLATE)
        if file.is_file() and "__pycache__" not in relative.parts:
            target = path / renamed(str(relative))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(renamed(file.read_text()))
    return path


def _why_name_is_unusable(package: str, distribution: str) -> str | None:
    if not distribution:
        return "it needs an ASCII letter or digit"
    if keyword.iskeyword(package):
        return "that is a Python keyword"
    if package in sys.stdlib_module_names or package == "test":
        return "Python has a module of that name"
    if distribution in _DEPENDENCIES:
        return f"it would clash with {distribution}, which the project uses"
    if package in _CMAKE_TARGETS:
        return "CMake keeps that name for a target of its own"
    return None
