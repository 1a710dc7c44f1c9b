"""Runs the command line as a user does."""

import subprocess
import sys


def ext_tensor(*words, status=0, **options):
    """What it printed, once it has exited with `status`."""
    command = [sys.executable, "-m", "ext_tensor", *map(str, words)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout
