"""Saving a bound op as bytes and restoring it, and reading the files of saved/.

`pack` writes the format as the manual describes it, so the runtime is checked against the manual.
"""

import pickle
import random
import struct
import zlib

import ext_tensor as et
import ext_tensor.torch
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.builds import answer_of, write_answer
from support.paths import SAVED
from support.processes import run_python
from support.tensors import PLACES, bytes_of, random_bits

TENSOR, INT, FLOAT, STRING, NUMBER = range(5)


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def text(value):
    return value.encode() + b"\0"


def array(values):
    return text(values.dtype.name) + words(values.ndim, *values.shape) + values.tobytes()


def argument(name, kind, value, length=-1):
    return text(name) + words(kind, length) + value


def seal(body, version=1):
    front = b"EXTBOUND" + words(version, len(body) + 32) + body
    return front + words(zlib.crc32(front))


def pack(*arguments, library="ext_tensor", op="prelu", version=1):
    return seal(text(library) + text(op) + b"".join(arguments), version)


ALPHA = argument("alpha", TENSOR, array(np.float32([2, 3])))
PRELU = pack(
    ALPHA, argument("mode", STRING, text("channel")), argument("data_format", STRING, text("NCHW"))
)


def test_the_bytes_are_those_of_the_manual(device):
    alpha = torch.tensor([2.0, 3.0], device=device)
    assert et.bind(ops.prelu, alpha=alpha, mode="Channel").to_bytes() == PRELU


def test_version_1_of_an_embedding(device):
    layer = et.Bound.from_bytes((SAVED / "1-embedding.bound").read_bytes(), device)
    assert (layer.place, layer.arguments["eps"]) == (PLACES[device], 3)
    ids = torch.tensor([[[0, 1]], [[0, 0]]], device=device)
    # The rows are [1, 3] + [0, 0] and [6, 4] + [0, 0], so each has a variance of 1.
    assert_same(layer(list(ids)), np.float16([[[9, 22], [11, 18]]]))


def test_version_1_of_a_number_in_a_pickle():
    layer = pickle.loads((SAVED / "1-number.pickle").read_bytes())
    assert_same(layer(np.int8([1, 2])), np.int8([9, 8]))


def test_version_1_of_an_exported_program():
    program = torch.export.load(SAVED / "1-program.pt2").module()
    pooled, summed = program(torch.tensor([[0.5, -1], [2, 3]]), torch.tensor([0, 2, 2]))
    assert (pooled.tolist(), summed.tolist()) == ([[5, 5], [7.5, 7.5]], [5, 5])


def test_version_1_of_pickled_layers():
    embed, activate, pool = pickle.loads((SAVED / "1-layers.pickle").read_bytes())
    rows = activate(embed(torch.tensor([[1, 2]])))[0]
    assert rows.tolist() == [[-0.25, 0.5], [0.5, -0.25]]
    assert pool(rows, torch.tensor([0, 2, 2])).tolist() == [[0.5, 0.5], [1, 1]]


def test_the_lookup_layers_that_0_2_0_pickled():
    bag, pool = pickle.loads((SAVED / "0.2.0-lookups.pickle").read_bytes())
    ids = torch.tensor([0, 2, 1])  # both have the table [[0, 1], [2, 3], [4, 5]]
    assert bag(ids, torch.tensor([0, 2])).tolist() == [[2, 3], [2, 3]]
    assert pool([ids, ids], [torch.tensor([0, 3])] * 2).tolist() == [[6, 9, 4, 5]]


@pytest.mark.slow
def test_the_bound_formula_that_0_2_0_pickled():
    code = f"""
import pickle, torch
library, layer = pickle.load(open({str(SAVED / "0.2.0-formula.pickle")!r}, "rb"))
print(layer(torch.tensor([1.0, 3.0])).tolist())
"""
    assert run_python(code) == "[-2.0, 3.0]"  # (x - mean(x)) * weight, with a weight of [2, 3]


def test_the_cast_to_a_scale_that_0_2_0_saved():
    scales = et.Bound.from_bytes((SAVED / "0.2.0-scale.bound").read_bytes())(torch.tensor([4.0]))
    assert (scales.dtype, scales.float().tolist()) == (torch.float8_e8m0fnu, [4])


def test_version_1_of_each_kind_of_attribute(probes):
    layer = et.Bound.from_bytes((SAVED / "1-attributes.bound").read_bytes())
    assert bytes_of(layer()) == "0 7 0.5 naïve int8 average -inf 1 <a> <> <b]> 1/1 0/0".encode()


@pytest.mark.parametrize("dtype", et.bind(ops.cast, dtype="bool").dtypes["x"][1:])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_every_bit_of_a_weight_is_kept(device, dtype, shape):
    x = random_bits(35, dtype)[: np.prod(shape, dtype=int)].reshape(shape)
    saved = et.bind(ops.cast, x=x.to(device), dtype="bool").to_bytes()
    kept = et.Bound.from_bytes(saved, device).arguments["x"]
    assert (kept.dtype, kept.shape) == (dtype, shape)
    assert saved[-8:] == words(zlib.crc32(saved[:-8]))
    assert bytes_of(kept.reshape(-1)) == bytes_of(x.reshape(-1))


@pytest.mark.parametrize("number", [-3, 2**63 + 1, 0.1, 1 + 2j])
def test_a_number_is_kept_exactly(number):
    kept = pickle.loads(pickle.dumps(et.bind(ops.elementwise_add, y=number))).arguments["y"]
    assert (type(kept), kept) == (type(number), number)


@pytest.mark.parametrize("kind", [bytearray, memoryview, lambda b: np.frombuffer(b, np.uint8)])
def test_any_buffer_restores(kind):
    assert et.Bound.from_bytes(kind(PRELU)).to_bytes() == PRELU


def test_a_new_process_restores_an_op_once_it_has_loaded_the_library(device, shipped, tmp_path):
    layer = et.bind(shipped.add_rms_norm, weight=torch.tensor([2.0, 3.0], device=device), eps=0)
    (tmp_path / "layer").write_bytes(pickle.dumps(layer))
    printed = run_python(f"""
import pickle, numpy as np, ext_tensor as et
saved = open({str(tmp_path / "layer")!r}, "rb").read()
try:
    pickle.loads(saved)
except RuntimeError as error:
    print(error)
et.load({shipped.path!r})
x, residual = (et.from_dlpack(np.float32([1, 1])).copy_to({device!r}) for _ in range(2))
pickle.loads(saved)(x, residual)
print(np.from_dlpack(x.copy_to("cpu")).round(3).tolist())
""")
    assert printed.splitlines() == [
        "can't restore a bound op: it is the op 'add_rms_norm' of the library 'shipped', which is "
        "not loaded",
        "[2.0, 3.0]",
    ]


def test_a_bound_op_keeps_its_code_and_a_restored_one_takes_the_latest(tmp_path):
    layer = et.bind(et.build(write_answer(tmp_path / "rebound.c", 1), cuda=False).answer)
    assert answer_of(et.build(write_answer(tmp_path / "rebound.c", 2), cuda=False)) == 2
    restored = et.Bound.from_bytes(layer.to_bytes())
    assert [np.from_dlpack(each()).item() for each in (layer, restored)] == [1, 2]


def test_a_library_name_is_never_opened_as_a_path(probes):
    with refused(RuntimeError, "is not loaded"):
        et.Bound.from_bytes(pack(library=probes.path, op="counters"))


def test_an_attribute_that_the_bytes_lack_takes_its_default():
    assert et.Bound.from_bytes(pack(ALPHA)).arguments["mode"] == "all"


def test_every_truncation_is_named():
    for size in range(len(PRELU)):
        with refused(ValueError, "can't restore a bound op", "truncated"):
            et.Bound.from_bytes(PRELU[:size])


def test_every_flipped_bit_is_named():
    for bit in range(8 * len(PRELU)):
        damaged = bytearray(PRELU)
        damaged[bit // 8] ^= 1 << bit % 8
        cause = {0: "don't start with EXTBOUND", 2: "their header says"}.get(bit // 64, "damaged")
        with refused(ValueError, cause):
            et.Bound.from_bytes(damaged)


@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        (PRELU + b"\n", ValueError, "go on past the op's end"),
        (pack(version=2), ValueError, "format version 2, which is newer"),
        (pack(version=0), ValueError, "version is below 1"),
        (pack(op="gone"), ValueError, "no op is named 'ext_tensor.gone'"),
        (pack(argument("slope", INT, words(1))), TypeError, "no argument is named 'slope'"),
        (pack(argument("mode", INT, words(1))), TypeError, "mode is an int"),
        (pack(ALPHA, ALPHA), TypeError, "alpha is given twice"),
        (pack(*[ALPHA] * 33), ValueError, "too many arguments"),
        (pack(ALPHA[:-1]), ValueError, "runs past the end"),
        (pack(b"unended"), ValueError, "runs past the end"),
        (pack(argument("alpha", 5, b"")), ValueError, "no known kind"),
        (pack(argument("alpha", TENSOR, b"", 2**40)), ValueError, "length is out of range"),
        (pack(argument("alpha", TENSOR, text("float7"))), TypeError, "float7"),
        (pack(argument("alpha", TENSOR, text("int8") + words(33))), ValueError, "rank"),
        (pack(argument("alpha", TENSOR, text("int8") + words(1, -1))), ValueError, "negative"),
        (pack(argument("alpha", TENSOR, text("int8") + words(1, 2**50))), ValueError, "past the"),
        (pack(argument("alpha", NUMBER, array(np.array(1, np.int8)))), ValueError, "a number"),
        ("EXTBOUND", TypeError, "bytes-like"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_that_are_whole_but_wrong_are_refused_by_their_cause(data, error, cause):
    with refused(error, cause):
        et.Bound.from_bytes(data)


def test_resealed_damage_is_refused_or_gives_an_op_that_saves():
    generator, outcomes = random.Random(0), set()
    bodies = [path.read_bytes()[24:-8] for path in sorted(SAVED.glob("*embedding.bound"))]
    bodies.append(et.bind(ops.elementwise_add, y=1j).to_bytes()[24:-8])
    for _ in range(5000):
        body = bytearray(generator.choice(bodies))
        at = generator.randrange(len(body))
        body[at : at + generator.randrange(3)] = generator.choice([b"", b"\0", b"\4", b"\xff"])
        try:
            saved = et.Bound.from_bytes(seal(body)).to_bytes()
            assert et.Bound.from_bytes(saved).to_bytes() == saved
            outcomes.add("restored")
        except (ValueError, TypeError, RuntimeError):
            outcomes.add("refused")
    assert outcomes == {"restored", "refused"}
