"""What the headers and the libraries offer to C, as GCC and binutils see it on x86-64."""

import re
import subprocess
import tempfile
from pathlib import Path

import dwarf

FROZEN, GROWABLE = "frozen", "may grow at its end"

# GCC's -aux-info: "/* file:line:NF */ static int f (int a); /* (a) int a; */".
_PROTOTYPE = re.compile(
    r"/\* (.+):\d+:\w+ \*/ (extern|static) (.*?)(\w+) (\(.*?\));(?: /\* \((.*?)\).*)?$", re.M
)
_LINE_MARK_OR_MACRO = re.compile(r'^# \d+ "(.*)"|^#define (EXT_\w+)(\(.*?\))? ?(.*)', re.M)
_ARITHMETIC = re.compile(r"(\b(\d|EXT_|ext_)\w*|[-+*/<>|&~() ])+")
_STAGE_VARIABLE = re.compile(r"\bext_\w+_\b")  # which only the body of a row stage has
_COMMENTED_STRUCT = re.compile(r"(/\*(?:(?!\*/).)*\*/\n)?typedef struct (\w+) \{", re.S)


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def exports_of(library):
    lines = output_of("nm", "--dynamic", "--defined-only", library).splitlines()
    return {line.split()[-1] for line in lines if " ext_host_" not in line}


def describe(include, exports):
    """The entries for a folder of headers, and for the symbols that the library exports."""
    headers = {path: path.read_text() for path in sorted(include.rglob("*.*"))}
    # A header whose first line says "Internal" offers no names.
    public = {str(path) for path, text in headers.items() if "Internal" not in text.split("\n")[0]}
    entries = {f"header {Path(path).relative_to(include)}": "public" for path in sorted(public)}

    with tempfile.TemporaryDirectory() as folder:
        source, built, listing = (Path(folder, name) for name in ("all.c", "all", "prototypes"))
        includes = "".join(f'#include "{path}"\n' for path in headers if path.suffix == ".h")
        source.write_text(includes)
        gcc = ["gcc", "-std=gnu11", "-march=x86-64", f"-I{include}", source]
        debug = ["-g", "-fno-eliminate-unused-debug-types"]
        output_of(*gcc, *debug, "-aux-info", listing, "-c", "-o", built)
        types = dwarf.top_level_entries(output_of("readelf", "--debug-dump=info", built))
        macros, constants = _macros(output_of(*gcc, "-E", "-dD"), public)
        structs = [each for each in types if each.tag == "structure_type" and each.children]
        structs = [each for each in structs if _is_ours(each.name)]

        # Debug information has neither alignments nor the values of macros.
        questions = [*constants, *(f"_Alignof(struct {each.name})" for each in structs)]
        prints = "".join(f'__builtin_printf("%lld ", (long long)({each}));\n' for each in questions)
        source.write_text(f"{includes}int main(void) {{\n{prints}}}\n")
        output_of(*gcc, "-o", built)
        answers = dict(zip(questions, output_of(built).split(), strict=True))
        entries |= _functions(listing.read_text(), public, exports)

    entries |= macros | {f"constant {name}": answers[name] for name in constants}
    promises = _promises("".join(headers.values()))
    for each in structs:
        size, alignment = each.number("byte_size"), answers[f"_Alignof(struct {each.name})"]
        promise = promises.get(each.name)
        assert promise, f"the comment on {each.name} must say {FROZEN!r} or {GROWABLE!r}"
        entries[f"struct {each.name}"] = f"{size} bytes, aligned to {alignment}, {promise}"
        entries |= _fields(each, each.name, 0)
    return entries | _typedefs_and_enums(types)


def _is_ours(name):
    return name.lower().startswith("ext_") and not name.endswith("_")


def _functions(listing, public, exports):
    entries = {f"symbol {name}": "no prototype" for name in sorted(exports)}
    for file, linkage, result, name, parameters, names in _PROTOTYPE.findall(listing):
        for each in re.findall(r"\w+", names):
            parameters = re.sub(rf" ?\b{each}\b", "", parameters)
        prototype = (result + parameters).replace("_Bool", "bool")
        if name in exports:
            entries[f"symbol {name}"] = prototype
        elif linkage == "static" and file in public and _is_ours(name):
            entries[f"inline {name}"] = prototype
    return entries


def _macros(preprocessed, public):
    """The entries of those that are not numbers, and the names of those that are."""
    entries, constants, file = {}, [], None
    for mark, name, parameters, body in _LINE_MARK_OR_MACRO.findall(preprocessed):
        file = mark or file
        if file not in public or not _is_ours(name) or name.endswith("_H"):
            continue
        if not parameters and _ARITHMETIC.fullmatch(body) and not _STAGE_VARIABLE.search(body):
            constants.append(name)
        else:
            entries[f"macro {name}"] = re.sub(r"\w+", "_", parameters) or "no arguments"
    return entries, constants


def _promises(text):
    promises = {}
    for comment, name in _COMMENTED_STRUCT.findall(text):
        words = " ".join(re.findall(r"\w+", comment.lower()))
        promises[name] = next((each for each in (FROZEN, GROWABLE) if each in words), None)
    return promises


def _fields(struct, path, start):
    entries = {}
    for member in struct.children:
        name, offset = f"{path}.{member.name}", start + member.number("data_member_location")
        entries[f"field {name}"] = f"{dwarf.spelling(member.type)} at {offset}"
        if member.type.tag in ("structure_type", "union_type") and not member.type.name:
            entries |= _fields(member.type, name, offset)
    return entries


def _typedefs_and_enums(types):
    entries = {}
    for each in types:
        if each.tag == "typedef" and _is_ours(each.name):
            entries[f"typedef {each.name}"] = dwarf.spelling(each.type)
        elif each.tag == "enumeration_type":
            ours = [value for value in each.children if _is_ours(value.name)]
            entries |= {f"constant {one.name}": str(one.number("const_value")) for one in ours}
            if _is_ours(each.name):
                entries[f"enum {each.name}"] = f"{each.number('byte_size')} bytes"
    return entries
