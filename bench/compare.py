"""Compares our times in two runs, such as one before a change and one after it.

python -m bench.compare before/cuda.json after/cuda.json
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean


def load_times(path: Path) -> dict[str, dict[str, float]]:
    """Our time for each case of each family."""
    families = json.loads(path.read_text(encoding="utf-8"))
    return {family: {r["name"]: r["ours"] for r in results} for family, results in families.items()}


def comparison(before: Path, after: Path) -> list[str]:
    """The lines of a Markdown table, over the cases that both runs have."""
    old = load_times(before)
    lines = ["| Family | Cases | After / before | Worst | Worst case |", "|---|--:|--:|--:|---|"]
    for family, new in load_times(after).items():
        shared = new.keys() & old.get(family, {}).keys()
        if ratios := {name: new[name] / old[family][name] for name in shared}:
            mean, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
            lines.append(
                f"| {family} | {len(ratios)} | {mean:.3f} | {ratios[worst]:.3f} | {worst} |"
            )
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    print(*comparison(**vars(parser.parse_args())), sep="\n")
