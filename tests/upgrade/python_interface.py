"""What the Python package offers: its names, the built-in ops and the command line."""

import argparse
import inspect
import re

_PROTOCOLS = {"__init__", "__call__", "__dlpack__", "__dlpack_device__", "__reduce__"}
_PRIVATE = {"ext_tensor.Bound.__init__", "ext_tensor.Library.__init__"}  # bind and load make these


def describe_module(module):
    entries = {f"module {module.__name__}": "public"}
    for name in module.__all__:
        entries |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return entries


def _describe(path, value):
    if inspect.isclass(value):
        return _describe_class(path, value)
    if inspect.ismodule(value):
        return {f"module {path}": "public"}
    if not callable(value):
        return {f"attribute {path}": "public"}
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return {f"function {path}": str(inspect.Signature(bare))}


def _describe_class(path, cls):
    bases = ", ".join(base.__name__ for base in cls.__bases__)
    entries = {f"class {path}": f"of {bases}; pickles name the module {cls.__module__}"}
    for owner in cls.__mro__:
        if owner.__module__.partition(".")[0] != path.partition(".")[0]:
            continue  # what a framework's base class has is the framework's to keep
        for name in [*inspect.get_annotations(owner), *vars(owner)]:
            member = f"{path}.{name}"
            if (name in _PROTOCOLS or not name.startswith("_")) and member not in _PRIVATE:
                entries |= _describe(member, getattr(cls, name, None))
    return dict(sorted(entries.items()))


def describe_ops(declarations):
    entries = {}
    for op in sorted(declarations, key=lambda op: op.name):
        entries[f"op {op.name}"] = "deterministic" if op.deterministic else "not deterministic"
        for title, kind in ("Inputs", "input"), ("Attributes", "attr"), ("Outputs", "output"):
            params = re.split(r",\s*(?=\w+:)", op.fields[title]) if op.fields[title] else []
            for position, param in enumerate(params):
                name, _, declared = param.partition(": ")
                if kind == "output":  # that it equals another gradient changes no call
                    declared = declared.partition(" = ")[0]
                entries[f"{kind} {op.name}.{name}"] = f"#{position} {declared}"
        for name, dtypes in op.types.items():
            entries[f"dtypes {op.name}.{name}"] = " | ".join(dtypes)
    return entries


def describe_command(parser):
    entries = {f"command {parser.prog}": "public"}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                entries |= describe_command(command)
            continue
        count = "1" if action.nargs is None else action.nargs
        required = action.required and count != "*"  # which an old argparse calls required
        need = "required" if required else f"default {action.default!r}"
        need = need.replace(repr(argparse.SUPPRESS), "None")
        for name in action.option_strings or [action.metavar or action.dest]:
            entries[f"argument {parser.prog} {name}"] = f"takes {count}, {need}"
    return entries
