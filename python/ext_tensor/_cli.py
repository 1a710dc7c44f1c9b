"""The `ext-tensor` command. Each subcommand is a function here that gives the exit status."""

import argparse
import re
import shlex
import shutil
import sys
import textwrap
import warnings
from functools import partial
from pathlib import Path

from . import _core, _info, _library
from ._build import build
from ._library import Library, load

# Exit statuses. A finding is a bug that `check` found in an op.
SUCCESS, FINDING, FAILED = 0, 1, 2


def _library_of(args: argparse.Namespace) -> Library:
    """The library that the FILE arguments mean: the built-in ops, a built one, or a new build."""
    if not args.files:
        return _library.builtins
    if len(args.files) == 1 and re.search(r"\.so(\.\d+)*$", args.files[0], re.IGNORECASE):
        return load(args.files[0])
    return build(
        args.files,
        name=args.name,
        flags=shlex.split(args.flags),
        cuda_flags=shlex.split(args.cuda_flags),
        cuda=args.cuda,
        verbose=args.verbose,
    )


def _new_command(args: argparse.Namespace) -> int:
    from ._new import write_project

    folder = write_project(Path(args.name))
    print(f"Wrote {folder}. To install and test it:\n")
    print(f"    cd {shlex.quote(str(folder))}\n    pip install '.[test]'\n    pytest")
    return SUCCESS


def _print_generated_files(args: argparse.Namespace) -> int:
    from ._build.emit import generated_files

    for name, text in generated_files(args.files).items():
        print(f"/* ==== {name} ==== */\n{text}")
    return SUCCESS


def _build_command(args: argparse.Namespace) -> int:
    if args.emit:
        return _print_generated_files(args)
    library = _library_of(args)
    path = Path(library.path)
    if args.output:
        target = Path(args.output)
        if target.is_dir() or args.output.endswith("/"):
            target /= f"lib{library.name}.so"
        if target.is_file() and not target.read_bytes().startswith(b"\x7fELF"):
            raise FileExistsError(f"{target} is there already, and is not a library")
        target.parent.mkdir(parents=True, exist_ok=True)
        # A process may have the old file loaded, so it is replaced and not written over.
        path = Path(shutil.copy(path, target.with_name(f".{target.name}.partial"))).replace(target)
    print(path)
    return SUCCESS


def _list_command(args: argparse.Namespace) -> int:
    library = _library_of(args)
    ops = [library._declarations[name] for name in library.__all__]
    if args.stub:
        print("# Written by `ext-tensor list --stub`.")
        body = "\n".join(op.stub() for op in ops)
        if "Sequence[" in body:
            print("from collections.abc import Sequence")
        print(f"from typing import Any\n\n{body}")
        return SUCCESS
    for op in ops:
        devices = ", ".join(["cpu"] * op.has_cpu + ["cuda"] * op.has_gpu) or "no kernel"
        print(f"{library.name}.{op.signature()}  [{devices}]")
        print(textwrap.indent(op.description(), "    "), end="\n\n")
    return SUCCESS


def _info_command(args: argparse.Namespace) -> int:
    settings = [_info.SETTINGS[setting]() for setting in args.settings]
    print(*settings or [_info.report(list(map(load, args.libraries)))])
    return SUCCESS


def _check_command(args: argparse.Namespace) -> int:
    from ._check import built_in, check_library

    library = _library_of(args)
    hints = args.hints
    if hints is None and args.files:
        beside = Path(args.files[0]).with_name(f"{Path(args.files[0]).stem}_check.py")
        hints = beside if beside.exists() else None
    elif hints is None:
        hints = Path(built_in.__file__)
    clean = check_library(library, args.op, hints, args.calls, args.seed, args.timeout)
    return SUCCESS if clean else FINDING


def _whole_number(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def _add_source_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    """Adds the arguments that `_library_of` reads."""
    kinds = ".op, .c, .cpp and .cu files"
    if not required:
        kinds += "; or a built library; by default the built-in ops"
    parser.add_argument("files", nargs="+" if required else "*", metavar="FILE", help=kinds)
    group = parser.add_argument_group("building")
    group.add_argument("--name", help="the library's name (default: the first file's stem)")
    group.add_argument("--flags", default="", help="for every compiler, as --flags='-DN=4 -lm'")
    group.add_argument("--cuda-flags", default="", metavar="FLAGS", help="for nvcc alone")
    group.add_argument(
        "--cuda", action=argparse.BooleanOptionalAction, help="default: if there is a GPU"
    )
    group.add_argument("--verbose", "-v", action="store_true", help="print each command")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ext-tensor", description="Make, build, list and check ext_tensor op libraries."
    )
    parser.add_argument("--version", action="version", version=_core.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("new", help="write a small project that pip can install")
    command.add_argument("name", metavar="NAME", help="the folder, which also names the package")
    command.set_defaults(run=_new_command)

    command = commands.add_parser("build", help="build a library, and print its path")
    command.add_argument("--output", "-o", metavar="PATH", help="copy it to this file or folder/")
    command.add_argument(
        "--emit", action="store_true", help="only print the C and CUDA that the formulas become"
    )
    _add_source_arguments(command, required=True)
    command.set_defaults(run=_build_command)

    command = commands.add_parser("list", help="show a library's ops")
    command.add_argument("--stub", action="store_true", help="as a .pyi file")
    _add_source_arguments(command, required=False)
    command.set_defaults(run=_list_command)

    command = commands.add_parser("info", help="show versions, devices, flags and what is missing")
    for setting in _info.SETTINGS:
        command.add_argument(
            f"--{setting}", dest="settings", action="append_const", const=setting, help="only this"
        )
    command.add_argument(
        "libraries", nargs="*", metavar="LIBRARY", help="a built one, whose GPU code to show"
    )
    command.set_defaults(run=_info_command, settings=[])

    command = commands.add_parser("check", help="look for bugs in a library's ops; 1 on a finding")
    command.add_argument("--op", action="append", default=[], help="only this op; may be repeated")
    command.add_argument(
        "--hints",
        type=Path,
        metavar="FILE",
        help="valid inputs and references (default: <stem>_check.py, if it is there)",
    )
    command.add_argument(
        "--calls", type=_whole_number, default=100, help="for each op (default: 100)"
    )
    command.add_argument(
        "--seed",
        type=partial(_whole_number, least=0),
        default=1,
        help="the same one gives the same calls",
    )
    command.add_argument(
        "--timeout",
        type=_whole_number,
        default=20,
        metavar="SECONDS",
        help="for one call (default: 20)",
    )
    _add_source_arguments(command, required=False)
    command.set_defaults(run=_check_command)
    return parser


def main() -> int:
    args = _parser().parse_args()
    # Most warnings are a compiler's, to which a Python file and line would add nothing.
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    try:
        return int(args.run(args))
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"ext-tensor: {error}", file=sys.stderr)
        return FAILED
