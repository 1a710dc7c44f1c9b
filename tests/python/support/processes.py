"""Runs code in a new Python process."""

import os
import subprocess
import sys

from support.paths import PYTHON_TESTS


def run_interpreter(arguments, **environment):
    """How a new interpreter ends, and what it prints."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=None if "EXT_TEST_SEEDS" in os.environ else 300,
        check=False,
    )


def _with_the_tests_importable(environment):
    folders = [str(PYTHON_TESTS), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders)), **environment}


def run_script(module, *arguments, **environment):
    """The same for a module of the tests, such as "reliability.busy", as the main program."""
    return run_interpreter(["-m", module, *arguments], **_with_the_tests_importable(environment))


def run_ranks(count, module, *arguments):
    """The same for that many processes of torch.distributed, on this machine alone."""
    options = ["--standalone", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"]
    command = [*options, "--module", module, *arguments]
    return run_script("torch.distributed.run", *command, GLOO_SOCKET_IFNAME="lo")


def run_python(code, **environment):
    """What the code prints in a new interpreter."""
    done = run_interpreter(["-c", code], **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
