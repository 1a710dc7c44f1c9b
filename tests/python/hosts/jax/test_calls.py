"""Calls with JAX arrays, eager and under jit: values, dtypes, constants, references and errors."""

import re

import ext_tensor as et
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ext_tensor import ops
from support.builds import build_square
from support.jax_calls import (
    CALLS,
    IDS,
    OFFSETS,
    as_jax,
    assert_close,
    assert_equal,
    floats,
    ints,
    on_each_device,
    plainly,
    run_reference,
)
from support.paths import LIBRARIES


@pytest.fixture(scope="module")
def compiled():
    return et.build(LIBRARIES / "compiled.c", cuda=False)


@on_each_device
@pytest.mark.parametrize("name", CALLS)
def test_results_have_the_bits_of_a_plain_call(name):
    function, reference, arguments = CALLS[name]
    want = plainly(function, *arguments)
    assert_equal(function(*as_jax(arguments)), want)
    assert_equal(jax.jit(function)(*arguments), want)
    if reference:
        assert_close(want, run_reference(reference, *arguments))


@on_each_device
def test_a_program_is_the_custom_call_alone(device):
    x, alpha = as_jax((floats(4, 3), floats(1)))
    program = jax.jit(ops.prelu).lower(x, alpha).compile()
    assert re.findall(r'custom_call_target="(\w+)"', program.as_text()) == ["ext_tensor"]
    with jax.transfer_guard("disallow_explicit"):
        assert program(x, alpha).devices() == {jax.devices(device)[0]}


@on_each_device
def test_every_dtype_goes_in_and_out():
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
    names += " float16 bfloat16 float32 float64 complex64 complex128"
    x = np.float32([0, 1, 3, 96])
    want = [x.astype(name) for name in names.split()]
    with jax.enable_x64(True):
        there = jax.jit(lambda x: [ops.cast(x, each.dtype) for each in want])(x)
        back = jax.jit(lambda xs: [ops.cast(each, "float32") for each in xs])(there)
    assert_equal(there, want)
    assert_equal(back, [(x != 0).astype("float32")] + [x] * 16)


@on_each_device
def test_quantized_and_empty_calls():
    def function(x, y, nothing, offsets):
        return [
            ops.quantized_elementwise(x, y, "mul", 0.5, 1.0, 0.25),
            ops.elementwise_add(nothing, y),
            ops.sequence_pool(nothing, offsets, pad_value=7),
        ]

    arguments = np.int8([[1, -7, 100]]), floats(3), floats(0, 3), ints(0, 0, 0)
    got = jax.jit(function)(*arguments)
    assert_equal(got, plainly(function, *arguments))
    assert_equal(got[2], np.full((2, 3), 7, "float32"))


@on_each_device
def test_subnormals_are_kept_though_xla_flushes_its_own():
    x = np.full(1 << 18, 2.0**-140, "float32")  # enough for several threads
    assert_equal(jax.jit(ops.elementwise_add)(x, x), x + x)


@on_each_device
def test_a_python_number_is_taken_as_in_a_plain_call():
    def function(half, zero, whole, complex_):
        return [
            ops.elementwise_mul(half, 0.1),
            ops.elementwise_mul(half, np.float32(0.7)),
            ops.elementwise_mul(et.from_dlpack(np.array(0.3, "float32")), half),
            ops.elementwise_add(2**64 - 1, whole),
            ops.elementwise_mul(complex_, 2 - 1j),
            ops.elementwise_div(1, ops.elementwise_mul(zero, 0.0)),
            ops.elementwise_div(1, ops.elementwise_mul(zero, -0.0)),
        ]

    arguments = floats(64, dtype="bfloat16"), floats(1, low=1), np.uint64([5]), np.complex64([1j])
    with jax.enable_x64(True):
        assert_equal(function(*as_jax(arguments)), plainly(function, *arguments))


@on_each_device
@pytest.mark.parametrize(("dtype", "number"), [("bfloat16", 0.1), ("float32", 3), ("int8", 3)])
def test_a_weak_type_follows_the_other_operand(dtype, number):
    x = jnp.arange(9).astype(dtype)
    assert_equal(jax.jit(ops.elementwise_mul)(number, x), number * x)


def test_a_weak_float_never_becomes_an_integer():
    with pytest.raises(TypeError, match="y is float32, but must be int32"):
        jax.jit(ops.elementwise_mul)(ints(1, 2), 0.5)


@on_each_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_tensors_are_constants_in_any_position(device, dtype):
    x, weight = jnp.asarray(floats(2, 3, dtype=dtype)), floats(3, 2, dtype=dtype)
    tensor = et.from_dlpack(jnp.asarray(weight.T))
    constants = [weight.T, tensor, tensor.copy_to("cpu"), tensor.copy_to(device)]
    if dtype == "float32":
        weight.flags.writeable = False
        constants.append(et.from_dlpack(weight.T))

    def function(x):
        return [(ops.elementwise_sub(c, x), ops.elementwise_sub(x, y=c)) for c in constants]

    want = [(weight.T - x, x - weight.T)] * len(constants)
    assert_equal(function(x), want)
    assert_equal(jax.jit(function)(x), want)


@on_each_device
@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bound_op_takes_arrays_and_tracers(home):
    x, alpha = floats(2, 3, dtype="bfloat16"), floats(3)
    layer = et.bind(ops.prelu, alpha=alpha, mode="channel").to(home)
    want = ops.prelu(jnp.asarray(x), alpha, mode="channel")
    assert_equal(
        [layer(jnp.asarray(x)), jax.jit(layer)(x), jax.jit(jax.vmap(layer))(x[None])[0]], [want] * 3
    )
    slopes = jax.jit(jax.grad(lambda x: layer(x).sum()))(x)
    assert_equal(slopes, np.where(x > 0, 1, alpha).astype("bfloat16"))


@on_each_device
def test_an_array_may_be_bound(device):
    weight = jnp.arange(3.0)
    layer = et.bind(ops.elementwise_sub, y=weight)
    weight.delete()
    assert layer.place.startswith(device)
    assert_equal(jax.jit(layer)(jnp.ones(3)), np.float32([1, 0, -1]))


@on_each_device
def test_a_constant_may_be_empty_or_wide(device):
    x, offsets = jnp.ones((0, 3)), et.from_dlpack(np.int64([0, 0])).copy_to(device)
    assert ops.elementwise_add(x, et.empty((0, 1), place=device)).shape == (0, 3)
    assert_equal(ops.sequence_pool(x, offsets, pad_value=2), np.full((1, 3), 2, "float32"))
    offsets.copy_from(np.int64([0, 2**32]))
    with pytest.raises(ValueError, match="offsets: it holds 4294967296, which needs jax_enable"):
        ops.sequence_pool(x, offsets)


@on_each_device
def test_a_sparse_gradient_has_empty_lists_for_a_table_that_no_slot_uses():
    def gradient(ids, offsets, tables, y_grad):
        keywords = {"pool_types": ["sum"], "table_of": [1]}
        return ops.embedding_pool_sparse_grad([ids], [offsets], tables, y_grad, **keywords)

    tables, y_grad = [floats(2, 3), floats(9, 1)], np.float32([[1], [10]])
    rows, values, counts = jax.jit(gradient)(ints(7, 2, 7), ints(0, 1, 3), tables, y_grad)
    assert [each.tolist() for each in (*rows, counts)] == [[], [2, 7, 7], [0, 2]]
    assert_equal(values, [np.zeros((0, 3), np.float32), np.float32([[10], [11], [0]])])


@on_each_device
def test_one_jax_array_in_a_list_is_enough():
    x = floats(7, 2)
    got = ops.sequence_pool_concat([x, x], [OFFSETS, jnp.asarray(OFFSETS)], ["max", "last"])
    assert_equal(got, ops.sequence_pool_concat([x, x], [OFFSETS, OFFSETS], ["max", "last"]))


@on_each_device
def test_lists_of_outputs_and_skipped_ones(shipped):
    def function(x):
        return (
            shipped.split(x, [1, 0, 5]),
            shipped.chunk(x, 3, out=[None, False, None]),
            shipped.silu_and_mul(x),
            shipped.ones_like(x),
        )

    x = floats(6)
    got = jax.jit(function)(x)
    assert_equal(got, plainly(function, x))
    assert_equal(got[1], [x[:2], None, x[4:]])


def test_optional_inputs_and_outputs(probes):
    x = floats(3)
    for function in (
        lambda x: probes.late_required(x=x, fill=1, count=2),
        lambda x: probes.late_required(x, x, 1.5, 2),
        lambda x: probes.fill_wanted(x, out=(False, [None, False], None)),
        lambda x: probes.total_grad([x, x], probes.total([x])),
    ):
        assert_equal(jax.jit(function)(x), as_jax(function(x)))


def test_every_kind_of_attribute(compiled):
    given = {"flag": np.False_, "n": np.int64(2**62), "limit": 0.1, "label": 'é "\\\n'}
    given |= {"dtype": jnp.float16, "mode": "Sum", "bounds": [np.nan, np.nan], "words": ["", "b"]}
    given |= {"modes": ("down", "up"), "flags": [True, False], "counts": [7, 7]}
    for keywords in {}, given:
        want = compiled.tell(np.zeros(1), **keywords)
        assert_equal(compiled.tell(jnp.zeros(1), **keywords), want)
    assert b"0.10000000000000001" in want.tobytes()


def test_without_x64_wide_dtypes_are_narrow_outside_the_kernel(shipped, probes):
    image = floats(1, 3, 3)
    assert_equal(shipped.roi_crop(jnp.asarray(image), ints([1, 2]), 2), image[None, :, 1:, 2:])
    assert probes.fill_wanted(jnp.ones(1))[2].dtype == jnp.int32
    assert_equal(ops.cast(jnp.float32(1e10), "int64"), np.int32(2**31 - 1))
    assert_equal(ops.elementwise_add(jnp.ones(2), np.ones(2)), np.float32([2, 2]))


@on_each_device
def test_references_are_written_in_place(shipped):
    rows, zeros = jnp.asarray(floats(2, 4)), jnp.zeros((3, 4))

    def write(keys, values):
        assert shipped.kv_write(rows, -rows, keys, values, ints(2, 0)) is None

    def functional(cache):
        keys, values = jax.new_ref(cache), jax.new_ref(cache)
        write(keys, values)
        return keys[...], values[...], cache

    want = zeros.at[ints(2, 0)].set(rows)
    assert_equal(jax.jit(functional)(zeros), (want, -want, zeros))
    for run in write, jax.jit(write):
        keys, values = jax.new_ref(zeros), jax.new_ref(zeros)
        run(keys, values)
        assert_equal((keys[...], values[...], zeros), (want, -want, np.zeros((3, 4), "float32")))

    address = keys.unsafe_buffer_pointer()
    jax.jit(write)(keys, values)
    assert keys.unsafe_buffer_pointer() == address


@on_each_device
def test_a_written_input_may_start_as_one_that_is_read(shipped):
    def step(a, b):
        params = [jax.new_ref(a), jax.new_ref(b)]
        shipped.sgd_step(params, [a, b], 0.5)
        return [each[...] for each in params]

    a, b = floats(3), floats(2, 2)
    assert_equal(jax.jit(step)(a, b), [a / 2, b / 2])


@on_each_device
def test_out_takes_a_reference():
    x = floats(3)
    out = jax.new_ref(jnp.zeros(3))
    assert ops.elementwise_add(x, x, out=out) is out
    ops.elementwise_mul(out, 2, out=out)
    assert_equal(out[...], 4 * x)
    with pytest.raises(ValueError, match=r"out has shape \[3\], but the result has \[1\]"):
        ops.elementwise_add(x[:1], 1, out=out)
    with pytest.raises(TypeError, match="out is float32, but the result is int8"):
        ops.cast(x, "int8", out=out)


def test_nothing_else_is_written(shipped):
    x, ref = jnp.ones((2, 2)), jax.new_ref(jnp.ones((2, 2)))
    for target in x, np.ones((2, 2), "float32"):
        with pytest.raises(BufferError, match=r"add_rms_norm: residual: .* pass jax.new_ref"):
            shipped.add_rms_norm(ref, target)
        with pytest.raises(BufferError, match=r"elementwise_add: out .* pass jax.new_ref"):
            ops.elementwise_add(x, x, out=target)
    with pytest.raises(ValueError, match="add_rms_norm: one reference is given twice"):
        shipped.add_rms_norm(ref, ref)


def test_an_op_with_no_results_still_runs(compiled):
    def total(x):
        compiled.check_positive(x)
        return x.sum()

    for function in total, jax.jit(total), jax.jit(jax.grad(total)):
        jax.block_until_ready(function(jnp.ones(2)))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="x holds -1"):
            jax.block_until_ready(function(-jnp.ones(2)))
            jax.effects_barrier()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: ops.prelu(x, x, mode="channel"),
        lambda x: ops.prelu(x, x, mode="sideways"),
        lambda x: ops.prelu(x, x, mode=3),
        lambda x: ops.prelu(x),
        lambda x: ops.prelu(x, "alpha"),
        lambda x: ops.cast(x, "float33"),
        lambda x: ops.cast(x, "int8", out=False),
        lambda x: ops.elementwise_add(x, IDS),
        lambda x: ops.elementwise_add(x, 1j),
        lambda x: ops.elementwise_add(x, x, axis=0.5),
        lambda x: ops.elementwise_add(x, x, axis=2**70),
        lambda x: ops.elementwise_add(x, np.ma.ones(3)),
        lambda x: ops.sequence_pool(x, 3),
        lambda x: ops.sequence_pool(x, OFFSETS, pad_value="zero"),
        lambda x: ops.sequence_pool_concat([x], [], ["sum"]),
        lambda x: ops.sequence_pool_concat([x], [OFFSETS], "sum"),
    ],
)
def test_tracing_raises_what_a_plain_call_does(mistake):
    x = floats(2, 3)
    with pytest.raises((TypeError, ValueError)) as plain:
        mistake(x)
    with pytest.raises(plain.type) as traced:
        jax.eval_shape(mistake, x)
    assert str(traced.value) == str(plain.value)


def test_what_jax_can_not_do_is_refused_by_name(shipped):
    x = jnp.ones(3)
    with pytest.raises(RuntimeError, match="positives: the size of kept depends on the data"):
        shipped.positives(x)
    with pytest.raises(TypeError, match="chunk: count: shapes may depend on it"):
        jax.jit(shipped.chunk)(x, 3)
    with pytest.raises(TypeError, match=r"cast: x: .*int4"):
        ops.cast(x.astype(jnp.int4), "int8")
    crop = jax.jit(lambda image: shipped.roi_crop(image, ints([0, 0]), 1))
    with pytest.raises(ValueError, match="roi_crop: it has no kernel for cuda"):
        jax.export.export(crop, platforms=["cuda"])(floats(1, 1, 1))


@on_each_device
def test_bad_values_reach_the_caller(device):
    table, scale = as_jax((floats(4, 6), floats(6)))
    # A GPU does not wait, so there it is our next wait or call that raises.
    for call, deferred, words in [
        (lambda: ops.emb_layernorm([IDS], [table], scale, scale), IndexError, "ids.0. holds 4"),
        (lambda: ops.sequence_pool(table, ints(0, 5, 4)), ValueError, "sequence_pool: offsets"),
    ]:
        error = deferred if device == "cuda" else jax.errors.JaxRuntimeError
        with pytest.raises(error, match=words):
            call().block_until_ready()
            et.synchronize()
    assert_equal(ops.elementwise_add(scale, 0), scale)


@pytest.mark.gpu
def test_on_a_gpu_the_next_op_raises_a_bad_value():
    x = jnp.ones((4, 2))
    assert jnp.isnan(ops.sequence_pool(x, ints(0, 5, 4))).any()
    with pytest.raises(jax.errors.JaxRuntimeError, match="from an earlier call"):
        ops.elementwise_add(x, 5).block_until_ready()


@pytest.mark.gpu
def test_an_op_is_ordered_on_the_stream_of_xla():
    @jax.jit
    def chain(x, add):
        slow = jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)
        return ops.elementwise_add(slow, add) * 2

    eye = jnp.eye(4096)
    for add in 1.0, 2.0, 3.0:
        assert (chain(eye, add) == (eye + add) * 2).all()


@pytest.mark.gpu
def test_scratch_comes_from_xla_and_goes_back():
    gpu, rows = jax.devices("cuda")[0], 1 << 20
    ids, table, y_grad = jnp.zeros(rows, "int32"), jnp.ones((9, 2)), jnp.ones((rows, 2))

    def run():
        return jax.block_until_ready(ops.emb_layernorm_grad([ids], [table], *y_grad[:2], y_grad))

    run()
    before = gpu.memory_stats()
    for _ in range(3):
        run()
    assert gpu.memory_stats()["bytes_in_use"] < before["bytes_in_use"] + rows

    program = jax.jit(lambda *a: ops.emb_layernorm_grad([a[0]], [a[1]], a[2], a[2], a[3]))
    arguments = ids, table, table[0], y_grad
    jax.block_until_ready(program(*arguments))
    count = gpu.memory_stats()["num_allocs"]
    results = jax.block_until_ready(program(*arguments))
    assert gpu.memory_stats()["num_allocs"] - count > len(jax.tree.leaves(results)) + 1


def test_a_rebuilt_library_never_runs_the_old_code():
    library = old = build_square("for_jax", 2)
    slope = jax.jit(jax.grad(lambda x: library.square(x).sum()))
    x = jnp.ones(1)
    assert (library.square(x), slope(x)) == (2, 4)
    library = build_square("for_jax", 3)
    assert (library.square(x), slope(x), old.square(x)) == (3, 6, 2)
    # The program is the key of JAX's disk cache.
    assert len({jax.jit(each.square).lower(x).as_text() for each in (old, library)}) == 2
