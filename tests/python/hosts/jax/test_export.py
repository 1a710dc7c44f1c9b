"""jax.export, and running what it saved."""

import subprocess
import sys

import jax
from ext_tensor import ops
from support.jax_calls import OFFSETS, assert_equal, floats, ints, on_each_device

OURS = [jax.export.DisabledSafetyCheck.custom_call("ext_tensor")]


@on_each_device
def test_an_export_takes_symbolic_shapes(shipped, device):
    def model(x, alpha, offsets):
        hidden = shipped.silu_and_mul(ops.prelu(x, alpha, mode="channel"))
        pooled, back = jax.vjp(lambda hidden: ops.sequence_pool(hidden, offsets), hidden)
        return pooled, back(pooled)

    rows, width, batch = jax.export.symbolic_shape("rows, width, batch")
    shapes = ((rows, 2 * width), "float32"), ((2 * width,), "float32"), ((batch + 1,), "int32")
    exported = jax.export.export(jax.jit(model), platforms=[device], disabled_checks=OURS)(
        *(jax.ShapeDtypeStruct(*each) for each in shapes)
    )
    assert exported.out_avals[0].shape == (batch, width)
    for width, offsets in (4, OFFSETS), (6, ints(0, 2)):
        arguments = floats(offsets[-1], width), floats(width), offsets
        assert_equal(exported.call(*arguments), jax.jit(model)(*arguments))


NEW_PROCESS = """
import sys, ext_tensor as et, jax, pytest
jax.config.update("jax_platforms", "cpu")
x = jax.numpy.arange(2.0)
with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="install jaxlib"):
    patch.setattr(et._paths, "get_library_dir", lambda: "/no/handler/here")
    et.ops.cast(x, "int8")

import ext_tensor.jax
program = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
with pytest.raises(jax.errors.JaxRuntimeError, match="library shipped@.*; load that very build"):
    program.call(x).block_until_ready()
et.load(sys.argv[1])
print(program.call(x))
"""


def test_a_new_process_says_what_a_saved_program_lacks_and_then_runs_it(shipped):
    exported = jax.export.export(
        jax.jit(shipped.ones_like), platforms=["cpu"], disabled_checks=OURS
    )
    command = [sys.executable, "-c", NEW_PROCESS, shipped.path]
    saved = bytes(exported(floats(2)).serialize())
    assert subprocess.check_output(command, input=saved, timeout=300) == b"[1. 1.]\n"
