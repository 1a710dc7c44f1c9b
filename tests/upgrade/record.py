"""Records what the installed package adds to the baseline, and refuses to record a break.

The headers of each version are frozen the first time that it is recorded, so raise the version
last of all, just before a release.
"""

import argparse
import gzip
import io
import sys
import tarfile
from pathlib import Path

import ext_tensor as et
import interfaces
from comparer import compare


def contents_of(include):
    files = sorted(include.rglob("*.*"))
    return {str(path.relative_to(include)): path.read_bytes() for path in files}


def freeze(include, archive):
    """The same headers give the same bytes, as no time, owner or mode goes in."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in contents_of(include).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    with archive.open("wb") as file, gzip.GzipFile("", "wb", fileobj=file, mtime=0) as zipped:
        zipped.write(packed.getvalue())


def record(folder, parts, include, afresh):
    """Writes nothing, and gives the breaks, if there are any."""
    if afresh:
        for archive in folder.glob("headers-*.tar.gz"):
            archive.unlink()
    else:
        differences = [compare(interfaces.read(folder, part), parts[part]) for part in parts]
        if breaks := [line for each in differences for line in each.breaks]:
            return breaks
    for part, entries in parts.items():
        interfaces.write(folder, part, entries)
    if not interfaces.headers_archive(folder).exists():
        freeze(include, interfaces.headers_archive(folder))
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--afresh", action="store_true", help="forget the baseline; only before the first release"
    )
    afresh = parser.parse_args().afresh
    include = Path(et.get_include())
    if contents_of(include) != contents_of(Path(__file__).parents[2] / "include"):
        sys.exit("The installed headers are not this checkout's. Run `make package` first.")

    parts = {part: found for part, describe in interfaces.PARTS.items() if (found := describe())}
    if breaks := record(interfaces.BASELINE, parts, include, afresh):
        sys.exit("Nothing was recorded, as these would break users:\n  " + "\n  ".join(breaks))
    for part in interfaces.PARTS:
        print(f"{part}: {len(parts[part])} entries" if part in parts else f"{part}: not built")


if __name__ == "__main__":
    main()
