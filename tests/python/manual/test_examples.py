"""Every example in the manual is checked, and every link leads somewhere.

support/manual.py says how a page marks its examples.
"""

import re

import pytest
from support.manual import FENCED, PAGES, fenced_blocks, run_page
from support.paths import ROOT

CODE_LANGUAGES = {"c", "cpp", "cuda", "python", "pycon", "console"}
FENCE_WORDS = {"run", "file", "part", "test", "gpu", "status"}
MARKDOWN_FILES = sorted({*PAGES, *ROOT.glob("*.md")})


def each_of(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def pages_that_execute(*, on_gpu):
    return [
        path
        for path in PAGES
        for blocks in [fenced_blocks(path.read_text())]
        if any(block.is_executed and ("gpu" in block.words) == on_gpu for block in blocks)
    ]


@pytest.mark.slow
@each_of(pages_that_execute(on_gpu=False))
def test_a_pages_examples_run(path, tmp_path):
    run_page(path, tmp_path)


@pytest.mark.slow
@pytest.mark.gpu
@each_of(pages_that_execute(on_gpu=True))
def test_a_pages_examples_run_on_the_gpu(path, tmp_path):
    run_page(path, tmp_path, gpu=True)


def what_is_unchecked(block, page_blocks):
    """Why nothing would check this block, or None."""
    if unknown := block.words.keys() - FENCE_WORDS:
        return f"its fence has unknown words: {sorted(unknown)}"
    if "run" in block.words and block.language not in ("sh", "console"):
        return "only sh and console take `run`"
    if "test" in block.words:
        name = block.words["test"]
        return None if any((ROOT / "tests").rglob(name)) else f"there is no test {name}"
    if block.words.keys() & {"file", "part"}:
        users = page_blocks if "part" in block.words else page_blocks[page_blocks.index(block) :]
        return None if any(each.is_executed for each in users) else "no block could use its file"
    if block.language in CODE_LANGUAGES and not block.is_executed:
        return "its fence needs `file=`, `part=` or `test=`, or for a console `run`"
    return None


@each_of(PAGES)
def test_no_example_is_left_unchecked(path):
    blocks = fenced_blocks(path.read_text())
    reasons = {block.line: what_is_unchecked(block, blocks) for block in blocks}
    assert [f"line {line}: {reason}" for line, reason in reasons.items() if reason] == []


def anchors_of(path):
    """GitHub's anchor for each heading: in lower case, with hyphens, and with no punctuation."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        anchor = first = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{first}-{repeats}"
        anchors.add(anchor)
    return anchors


def leads_somewhere(link, path):
    file, _, anchor = link.partition("#")
    target = path.parent / file if file else path
    return target.exists() and (not anchor or anchor in anchors_of(target))


@each_of(MARKDOWN_FILES)
def test_each_relative_link_leads_to_a_file_and_a_heading(path):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", path.read_text()))
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]
    assert [link for link in links if not leads_somewhere(link, path)] == []


@pytest.mark.parametrize(
    "text",
    [
        "```python\nassert 1 + 1 == 3\n```\n",
        "```pycon\n>>> 1 + 1\n3\n```\n",
        "```sh run\nfalse\ntrue\n```\n",
        "```console run\n$ echo 2\n3\n```\n",
        "```console run status=1\n$ true\n```\n",
    ],
    ids=["python", "pycon", "sh", "console", "status"],
)
def test_a_wrong_example_fails_with_its_line(text, tmp_path):
    (tmp_path / "wrong.md").write_text(text)
    with pytest.raises(AssertionError, match=r'wrong\.md(:1:|", line 2)'):
        run_page(tmp_path / "wrong.md", tmp_path)
