"""No CPU kernel touches a byte beyond its tensors. One that does kills the child that runs it."""

import signal

import pytest
from support.instruction_sets import ISAS, skip_unless_the_cpu_has
from support.processes import run_script

pytestmark = pytest.mark.slow


def assert_finishes(done, isa):
    last_case = done.stdout.rstrip().rpartition("\n")[2]
    assert done.returncode == 0, f"status {done.returncode} in {last_case}\n{done.stderr}"
    assert done.stdout.endswith(f"finished on {isa}\n")


@pytest.mark.parametrize("isa", ISAS)
def test_every_op_stays_within_its_inputs_and_outputs(isa):
    skip_unless_the_cpu_has(isa)
    assert_finishes(run_script("reliability.guard_pages", EXT_TENSOR_ISA=isa), isa)


@pytest.mark.parametrize(("kind", "edge"), [("read", "end"), ("write", "start")])
def test_one_element_in_a_guard_fails_and_is_named(kind, edge):
    with pytest.raises(
        AssertionError, match=f"status -{signal.SIGSEGV} in a {kind} past the {edge}"
    ):
        assert_finishes(run_script("reliability.guard_pages", kind, edge), "any")
