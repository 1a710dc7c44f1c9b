"""The types of an object file, from its debug information as readelf prints it."""

import re
from dataclasses import dataclass, field

_ENTRY = re.compile(r" <(\d+)><(\w+)>: Abbrev Number: \d+ \(DW_TAG_(\w+)\)")
_ATTRIBUTE = re.compile(r" +<\w+> +DW_AT_(\w+) *: (?:\(.*\): )?(.*)")


@dataclass
class Entry:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)
    type: "Entry | None" = None  # None is void

    @property
    def name(self):
        return self.attributes.get("name", "")

    def number(self, attribute):
        return int(self.attributes.get(attribute, "0"), 0)  # a union's members have no offset


def top_level_entries(dump):
    by_offset, ancestors = {}, []
    for line in dump.splitlines():
        if found := _ENTRY.match(line):
            entry = by_offset[f"<0x{found[2]}>"] = Entry(found[3])
            ancestors[int(found[1]) :] = [entry]
            if len(ancestors) > 1:
                ancestors[-2].children.append(entry)
        elif found := _ATTRIBUTE.match(line):
            ancestors[-1].attributes[found[1]] = found[2].strip()
    for entry in by_offset.values():
        entry.type = by_offset.get(entry.attributes.get("type"))
    return ancestors[0].children


def spelling(entry, declarator=""):
    """A type as C spells it. `declarator` is what the types around it have added."""
    match entry.tag if entry else "void":
        case "void":
            named = "void"
        case "typedef" | "base_type":
            named = entry.name
        case "structure_type" | "union_type" | "enumeration_type":
            keyword = {"s": "struct", "u": "union", "e": "enum"}[entry.tag[0]]
            named = f"{keyword} {entry.name}".strip()
        case "const_type" if entry.type and entry.type.tag == "pointer_type":
            return spelling(entry.type, f"const {declarator}".strip())
        case "const_type":
            return f"const {spelling(entry.type, declarator)}"
        case "pointer_type" if entry.type and entry.type.tag in ("subroutine_type", "array_type"):
            return spelling(entry.type, f"(*{declarator})")
        case "pointer_type":
            return spelling(entry.type, f"*{declarator}")
        case "array_type":
            sizes = "".join(f"[{each.number('upper_bound') + 1}]" for each in entry.children)
            return spelling(entry.type, declarator + sizes)
        case "subroutine_type":
            parameters = ", ".join(spelling(each.type) for each in entry.children)
            return spelling(entry.type, f"{declarator}({parameters or 'void'})")
        case other:
            raise NotImplementedError(f"no spelling is known for DW_TAG_{other}")
    return f"{named} {declarator}".strip()
