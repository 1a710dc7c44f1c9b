"""Makes sessions of ONNX Runtime. A test that imports this is skipped where there can be none."""

import os
import re
from pathlib import Path

import ext_tensor.onnx
import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")
parser = pytest.importorskip("onnx.parser")
sessions = pytest.importorskip("bench.onnx_sessions")

RUN_MODEL = Path(os.environ.get("RUN_MODEL", "build/cmake/examples/example_run_model")).absolute()
default_device = "cpu"


def model_of(graph):
    """A graph in ONNX's text, which imports version 1 of each domain that it names."""
    domains = "".join(f', "{name}" : 1' for name in set(re.findall(r"= (\w+)\.[a-z]", graph)))
    header = f'<ir_version: 9, opset_import: ["" : 19{domains}]>'
    return parser.parse_model(f"{header} graph {graph}").SerializeToString()


def new_options():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised, and need not be logged too
    options.intra_op_num_threads = 1
    ext_tensor.onnx.register(options)
    return options


def session_of(model, options=None, device=None, **settings):
    """By default it is on the test's `provider`, or on the CPU."""
    device = device or default_device
    if device == "cuda" and not sessions.has_cuda_provider():
        pytest.skip("ONNX Runtime has no CUDA provider; install onnxruntime-gpu")
    model = model_of(model) if isinstance(model, str) else model
    return sessions.open_session(model, options or new_options(), device, **settings)


@pytest.fixture
def provider(device, monkeypatch):
    """Runs a test once for each provider."""
    monkeypatch.setitem(globals(), "default_device", device)
    return device


def run(session, *inputs):
    session = session_of(session) if isinstance(session, str) else session
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_equal(got, want):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)
