"""Where the tests find the checkout's files."""

from pathlib import Path

PYTHON_TESTS = Path(__file__).parents[1]
ROOT = PYTHON_TESTS.parents[1]
LIBRARIES = PYTHON_TESTS / "libraries"  # the sources of the op libraries that tests build
SAVED = PYTHON_TESTS / "saved"  # files that a release wrote, and every later one must read
EXAMPLES = ROOT / "examples" / "ops"
