"""Shows the C and CUDA that formulas become, for `ext-tensor build --emit`."""

from .job import workspace
from .recipe import Recipe


def generated_files(files: list[str]) -> dict[str, str]:
    """The text of each file that is generated from the given .op files, by its name."""
    with workspace(Recipe.of(files, "emitted", [], [], cuda=False)) as job:
        if not job.formulas:
            raise ValueError("--emit shows what .op files become, and none is given")
        paths = [stem.with_suffix(end) for stem in job.formulas for end in (".h", ".c", ".cu")]
        return {path.name: path.read_text() for path in paths}
