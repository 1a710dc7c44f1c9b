"""The installed package still offers all that baseline/ records, and all that it adds is
recorded."""

import interfaces
import pytest
from comparer import compare
from interfaces import BASELINE, PARTS, RECORD


@pytest.fixture(scope="module", params=PARTS)
def differences(request):
    entries = PARTS[request.param]()
    if entries is None:
        pytest.skip(f"the {request.param} was not built")
    return compare(interfaces.read(BASELINE, request.param), entries)


def test_nothing_is_removed_or_changed(differences):
    if differences.breaks:
        pytest.fail("\n".join(["These would break users:", *differences.breaks]), pytrace=False)


def test_every_addition_is_recorded(differences):
    if differences.additions:
        advice = f"These break nothing. To keep them for ever, run `{RECORD}`:"
        pytest.fail("\n".join([advice, *differences.additions]), pytrace=False)


def test_the_headers_of_this_version_are_frozen():
    assert interfaces.headers_archive(BASELINE).exists(), f"run `{RECORD}`"
