"""Reads build_settings.txt, which holds the flags and patterns that CMake builds use too.

That file gives the reason for each. It is in cmake/, and is installed with the CMake package.
"""

import re
from pathlib import Path

from .._paths import get_cmake_dir


def _read(path: Path) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for name, value in re.findall(r"^(\w+) \+?= (.*)", path.read_text(), re.MULTILINE):
        values.setdefault(name, []).append(value)
    return {name: " ".join(parts) for name, parts in values.items()}


VALUES = _read(Path(get_cmake_dir(), "build_settings.txt"))  # the text of each setting, by name


def words(*names: str) -> list[str]:
    """The words of the named settings, as one list."""
    return [word for name in names for word in VALUES[name].split()]


def pattern(name: str) -> re.Pattern[str]:
    """A setting that is a regular expression. As in CMake, its `.` matches a newline too."""
    return re.compile(VALUES[name], re.DOTALL)
