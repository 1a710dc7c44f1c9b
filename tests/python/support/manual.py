"""Reads the code out of the manual's pages."""

import re

from support.paths import EXAMPLES, ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def not_in_an_example(shown):
    files = [*EXAMPLES.iterdir(), *EXAMPLES.with_name("hosts").iterdir()]
    examples = [path.read_text() for path in files if path.is_file()]
    return [code for code in shown if not any(code in example for example in examples)]
