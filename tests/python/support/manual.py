"""Finds the examples in the manual's pages, and runs them.

An example is a fenced block. The words after its opening fence say how it is checked; GitHub shows
only the first, which is the language.

    python           executed; its asserts are the checks
    pycon            a doctest, to show output or an error. `...` matches any text
    sh run           executed by `bash -e`
    console run      each `$ command` is executed, and must print the lines under it, with no stderr
    c file=ops.op    written to that file, for a later block to build or run. Any language will do
    c part=ops.op    one part of that file. The parts are joined before the page's first block, so
                     that a page can show many small ops, and build them once
    c test=test_x.py left to that test
    sh, text, cmake  only shown

Two more words may be added. `gpu` makes a block part of the page's GPU test alone, and `status=1`
gives the exit status of a `console run` block's last command.

A page's blocks run in order, in a new process, with one namespace and one scratch folder. That
folder starts with a link to `examples/`. To try one page:

    pytest tests/python/manual/test_examples.py -k formulas.md
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

from support.paths import EXAMPLES, PYTHON_TESTS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCED = re.compile(r"^( *)```([^\n`]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LENIENT = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE  # a page may cut or wrap long output


@dataclass
class Block:
    line: int  # of the opening fence, from 1
    language: str
    words: dict[str, str]  # `file=ops.op gpu` gives {"file": "ops.op", "gpu": ""}
    code: str

    @property
    def is_executed(self) -> bool:
        if self.words.keys() & {"file", "part", "test"}:
            return False
        return self.language in ("python", "pycon") or "run" in self.words


def page(name: str) -> str:
    return (ROOT / "docs" / name).read_text()


def fenced_blocks(text: str) -> list[Block]:
    found = []
    for match in FENCED.finditer(text):
        language, *words = match[2].split() or [""]
        line = text.count("\n", 0, match.start()) + 1
        code = textwrap.dedent(match[3]) if match[1] else match[3]
        found.append(Block(line, language, dict(word.partition("=")[::2] for word in words), code))
    return found


def blocks(text: str, languages: str) -> list[str]:
    """The code of the blocks in those languages, which are given as "c|cuda"."""
    return [block.code for block in fenced_blocks(text) if block.language in languages.split("|")]


def not_in_an_example(shown: list[str]) -> list[str]:
    files = [*EXAMPLES.iterdir(), *EXAMPLES.with_name("hosts").iterdir()]
    examples = [path.read_text() for path in files if path.is_file()]
    return [code for code in shown if not any(code in example for example in examples)]


def run_page(path: Path, folder: Path, *, gpu: bool = False) -> None:
    """Runs a page's examples in `folder`. Without `gpu` they see no GPU, so nvcc does not run."""
    import_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PYTHON_TESTS)]))
    done = subprocess.run(
        [sys.executable, "-m", __name__, path, *(["gpu"] if gpu else [])],
        cwd=folder,
        env=os.environ
        | {"PYTHONPATH": import_path}
        | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout


# ---- The rest runs in the page's own process ----


def _put_commands_on_path(folder: Path) -> None:
    """Makes `python` and `ext-tensor` mean this interpreter, however the package was installed."""
    python = shlex.quote(sys.executable)
    for name, command in {"python": python, "ext-tensor": f"{python} -m ext_tensor"}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    os.environ["PATH"] = os.pathsep.join([str(folder), os.environ["PATH"]])


def _write(name: str, code: str) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(code)


def _run_doctest(block: Block, path: Path, namespace: dict) -> None:
    test = doctest.DocTestParser().get_doctest(block.code, {}, path.name, str(path), block.line)
    test.globs = namespace  # the parser would copy it, and later blocks need what this one defines
    results = doctest.DocTestRunner(verbose=False, optionflags=LENIENT).run(test, clear_globs=False)
    assert results.attempted and not results.failed, f"{path}:{block.line}: the doctest fails"


def _run_console(block: Block, path: Path) -> None:
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.code, re.MULTILINE)
    assert steps, f"{path}:{block.line}: no line starts with '$ '"
    statuses = [0] * (len(steps) - 1) + [int(block.words.get("status", 0))]
    for (command, shown), status in zip(steps, statuses, strict=True):
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
        matches = doctest.OutputChecker().check_output(shown, done.stdout, LENIENT)
        report = f"{path}:{block.line}: `{command}` exited with {done.returncode}, and printed:"
        as_shown = matches and done.returncode == status and not done.stderr
        assert as_shown, f"{report}\n{done.stdout}{done.stderr}"


def _execute(block: Block, path: Path, namespace: dict) -> None:
    if block.language == "python":
        # The blank lines make a traceback point at the page's own line.
        exec(compile("\n" * block.line + block.code, str(path), "exec"), namespace)
    elif block.language == "pycon":
        _run_doctest(block, path, namespace)
    elif block.language == "console":
        _run_console(block, path)
    else:
        status = subprocess.run(["bash", "-e", "-o", "pipefail", "-c", block.code]).returncode
        assert status == 0, f"{path}:{block.line}: the commands exited with {status}"


def _run_blocks(path: Path, gpu: bool) -> None:
    chosen = [block for block in fenced_blocks(path.read_text()) if gpu or "gpu" not in block.words]
    Path("examples").symlink_to(ROOT / "examples")
    for name in {block.words["part"] for block in chosen if "part" in block.words}:
        _write(name, "\n".join(block.code for block in chosen if block.words.get("part") == name))

    # The examples run as a script would, so that they can pickle the classes that they define.
    sys.argv = [str(path)]
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in chosen:
        if "file" in block.words:
            _write(block.words["file"], block.code)
        elif block.is_executed:
            _execute(block, path, vars(script))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as commands:
        _put_commands_on_path(Path(commands))
        _run_blocks(Path(sys.argv[1]).resolve(), gpu=sys.argv[2:] == ["gpu"])
