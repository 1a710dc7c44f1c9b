import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import ext_tensor

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "ops"
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()


def blocks(text, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_tutorials_code_is_the_examples_code():
    examples = [path.read_text() for path in EXAMPLES.iterdir() if path.is_file()]
    shown = blocks(TUTORIAL, "c|cuda|python")
    assert len(shown) >= 10
    assert [code for code in shown if not any(code in example for example in examples)] == []


def test_the_readme_opens_with_the_one_line_example():
    assert blocks((ROOT / "README.md").read_text(), "c")[0] == (EXAMPLES / "swiglu.c").read_text()


def test_following_the_tutorial_gives_what_it_shows(tmp_path):
    for name, code in re.findall(r"\[`(\S+)`\]\(\S+\):\n\n```\w+\n(.*?)```", TUTORIAL, re.DOTALL):
        (tmp_path / name).write_text(code)
    steps = re.findall(
        r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(TUTORIAL, "console")), re.MULTILINE
    )
    assert len(steps) >= 7
    for command, shown in steps:
        command = re.sub(
            "^python", '"$PYTHON"', re.sub("^ext-tensor", "python -m ext_tensor", command)
        )
        environment = os.environ | {"PYTHON": sys.executable}
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (int("FAILED" in shown), ""), done.stdout
        for line in shown.splitlines():
            assert line.removesuffix(" ...") in done.stdout
    assert (tmp_path / "my_ops" / "pyproject.toml").exists()


# The tutorial runs the others.
@pytest.mark.parametrize("script", ["rms_norm_grad.py", "rotary.py", "nms.py"])
def test_an_example_runs(script, tmp_path):
    subprocess.run([sys.executable, EXAMPLES / script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "stems", [["rms_norm", "rms_norm_grad"], ["rotary"], ["nms"]], ids=lambda stems: stems[-1]
)
def test_an_example_passes_the_check(stems):
    files = [EXAMPLES / f"{stem}{suffix}" for stem in stems for suffix in (".c", ".cu")]
    assert f"{stems[-1]}: ok, 100 calls" in ext_tensor("check", *files, f"--op={stems[-1]}")
