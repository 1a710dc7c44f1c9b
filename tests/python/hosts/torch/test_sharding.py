"""Ops on DTensors. The checks are in sharded_ranks.py, which each group of processes runs just
once."""

import json
from functools import cache

import pytest
from support.processes import run_ranks

from . import sharded_ranks

pytestmark = [pytest.mark.slow, pytest.mark.huge]

CHECKS = [(count, name) for count, checks in sharded_ranks.CHECKS.items() for name in checks]


@pytest.fixture(scope="module")
def endings_of(tmp_path_factory):
    @cache
    def run(device, count):
        folder = tmp_path_factory.mktemp("ranks")
        done = run_ranks(count, sharded_ranks.__name__, device, folder)
        written = [json.loads(path.read_text()) for path in folder.iterdir()]
        return done, written

    return run


@pytest.mark.parametrize(("count", "check"), CHECKS)
def test_on_every_rank(endings_of, device, count, check):
    done, endings = endings_of(device, count)
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(endings) == count
    for ending in endings:
        assert ending[check] == "passed", ending[check]
