"""Tells breaks from additions. An interface is a dict from "<kind> <name>" to a line of text."""

import ast
from typing import NamedTuple

from c_interface import GROWABLE


class Differences(NamedTuple):
    breaks: list
    additions: list


def compare(old, new):
    found = Differences([f"{key} is gone; it was {old[key]}" for key in old if key not in new], [])
    for key, value in new.items():
        if key not in old:
            objection = _objection_to_new(key, value, old)
            message = f"{key} is new: {value}"
        elif value != old[key]:
            objection = "" if _extends(key, old[key], value) else "which old code can't follow"
            message = f"{key} was {old[key]}, and is now {value}"
        else:
            continue
        if objection:
            found.breaks.append(f"{message}, {objection}")
        else:
            found.additions.append(message)
    return found


def _objection_to_new(key, value, old):
    """Something new is a break only as a part of something old."""
    kind, name = key.split(" ", 1)
    owner = name.split(".")[0]
    if kind == "field" and f"struct {owner}" in old:
        offsets = [_offset(old[each]) for each in old if each.startswith(f"field {owner}.")]
        joins_a_union = _offset(value) in offsets and name.count(".") > 1
        appends = old[f"struct {owner}"].endswith(GROWABLE) and _offset(value) > max(offsets)
        if not (joins_a_union or appends):
            return "but only a struct that may grow can gain a field, and only at its end"
    has_default = kind == "attr" and " = " in value
    if kind in ("input", "attr", "output") and f"op {owner}" in old and not has_default:
        return "but an op can gain only an attribute with a default"
    is_required = kind == "argument" and value.endswith("required")
    if is_required and f"command {name.rpartition(' ')[0]}" in old:
        return "but old command lines lack it"
    return ""


def _offset(field):
    return int(field.rpartition(" at ")[2])


def _extends(key, old, new):
    match key.split(" ")[0]:
        case "struct":
            (size, rest), (new_size, new_rest) = old.split(" ", 1), new.split(" ", 1)
            return rest == new_rest and rest.endswith(GROWABLE) and int(new_size) > int(size)
        case "constant":
            return key == "constant EXT_ABI_VERSION" and int(new) > int(old)
        case "function":
            return _takes_every_call(_parameters(old), _parameters(new))
        case "dtypes":
            return set(old.split(" | ")) < set(new.split(" | "))
        case "attr":  # it may gain choices at the end, or a default
            kind, _, default = old.partition(" = ")
            new_kind, _, new_default = new.partition(" = ")
            return f"{new_kind} | ".startswith(f"{kind} | ") and default in ("", new_default)
    return False


class _Parameter(NamedTuple):
    position: int | None
    keyword: str | None
    default: str | None


def _parameters(signature):
    args = ast.parse(f"def f{signature}: pass").body[0].args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    parameters = [
        _Parameter(
            position if arg in positional else None,
            None if arg in args.posonlyargs else arg.arg,
            default and ast.unparse(default),
        )
        for position, (arg, default) in enumerate(
            zip(positional + args.kwonlyargs, defaults, strict=True)
        )
    ]
    parameters += [_Parameter(len(positional), "*", "()")] * bool(args.vararg)
    return parameters + [_Parameter(None, "**", "{}")] * bool(args.kwarg)


def _takes_every_call(old, new):
    def serves(now, before):
        return all(was in (None, has) for was, has in zip(before, now, strict=True))

    keeps_the_old = all(any(serves(now, before) for now in new) for before in old)
    return keeps_the_old and all(
        now.default or any(serves(now, before) for before in old) for now in new
    )
