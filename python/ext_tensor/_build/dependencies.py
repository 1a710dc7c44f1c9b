"""Learns from each tool's output which files it read."""

import os
import re
from collections.abc import Iterable
from pathlib import Path


def _absolute(paths: Iterable[str]) -> set[str]:
    # Not abspath, which would be wrong about a ".." that follows a link.
    return {str(Path(path).absolute()) for path in paths}


def of_rule(rule: Path) -> set[str]:
    """From what -MD wrote."""
    text = os.fsdecode(rule.read_bytes()).replace("\\\n", " ").partition(":")[2]
    words = re.findall(r"(?:\\[ \t]|[^ \t\n])+", text)
    return _absolute(re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word) for word in words)


def of_preprocessed(files: Iterable[Path]) -> set[str]:
    """From the marks of entering a file. nvcc's own -MD garbles unusual paths."""
    mark = re.compile(rb'\n# 1 "([^<].*)" 1\b')
    escaped = {path for file in files for path in mark.findall(file.read_bytes())}
    return _absolute(os.fsdecode(p.decode("unicode_escape").encode("latin-1")) for p in escaped)


def of_link(trace: str) -> set[str]:
    """From what --trace printed: objects and archives, since no other code is copied in."""
    found = re.findall(r"^(.*\.[ao])(?:\(.*\))?$", trace, re.MULTILINE)
    return _absolute(filter(os.path.isfile, found))
