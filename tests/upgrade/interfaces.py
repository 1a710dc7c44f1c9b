"""Each part of the installed package's interface, and the files in which the baseline keeps it."""

import importlib
from pathlib import Path

import c_interface
import ext_tensor as et
import python_interface
from ext_tensor import _cli, _library

BASELINE = Path(__file__).with_name("baseline")
RECORD = "python tests/upgrade/record.py"
_MODULES = ["", ".ops", ".torch", ".jax", ".onnx"]


def _c():
    exports = c_interface.exports_of(Path(et.get_library_dir(), "libext_tensor.so.0"))
    return c_interface.describe(Path(et.get_include()), exports)


def _onnx_adapter():
    adapter = Path(et.get_library_dir(), "libext_tensor_onnx.so")
    if not adapter.exists():
        return None
    names = sorted(c_interface.exports_of(adapter))
    return {f"symbol {name}": "as ONNX Runtime calls it" for name in names}


def _python():
    entries = {}
    for name in _MODULES:
        entries |= python_interface.describe_module(importlib.import_module(f"ext_tensor{name}"))
    return entries


# Each gives its entries, or None if that part was not built.
PARTS = {
    "c": _c,
    "onnx_adapter": _onnx_adapter,
    "python": _python,
    "ops": lambda: python_interface.describe_ops(_library.builtins._declarations.values()),
    "command_line": lambda: python_interface.describe_command(_cli._parser()),
}


def read(folder, part):
    return dict(line.split(": ", 1) for line in (folder / f"{part}.txt").read_text().splitlines())


def write(folder, part, entries):
    lines = [f"{key}: {value}\n" for key, value in entries.items()]
    (folder / f"{part}.txt").write_text("".join(lines))


def headers_archive(folder):
    return folder / f"headers-{et.__version__}.tar.gz"
