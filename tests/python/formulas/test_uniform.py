"""`uniform(seed)`, and the generator of ext_tensor/random.h behind it."""

import math
import subprocess

import ext_tensor as et
import pytest
import torch
from support.asserts import assert_same
from support.formulas import FormulaFile, gradients_of
from support.philox import philox, uniform

formulas = FormulaFile()

# The counter, the key and the result of Philox4x32-10, from the known answers of Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def draws(seed, stream, *shape):
    return torch.from_numpy(uniform(seed, math.prod(shape), stream)).view(shape)


def test_the_generator_gives_the_published_answers(tmp_path):
    lines = ""
    for counter, key, answer in KNOWN_ANSWERS:
        assert philox(key[0] + (key[1] << 32), counter).tolist() == answer
        words = [*key, *counter]
        wide = ", ".join(f"{words[i] + (words[i + 1] << 32)}U" for i in (0, 2, 4))
        lines += "".join(f'printf("%u ", ext_philox({wide}).words[{i}]);\n' for i in range(4))
    program = f"#include <ext_tensor/random.h>\n#include <stdio.h>\nint main(void) {{ {lines} }}"
    command = ["cc", "-I", et.get_include(), "-x", "c", "-", "-o", tmp_path / "answers"]
    subprocess.run(command, input=program, text=True, check=True)
    printed = subprocess.check_output(tmp_path / "answers").split()
    assert list(map(int, printed)) == [word for *_, answer in KNOWN_ANSWERS for word in answer]


noise = formulas.add("""
def fresh(seed) = uniform(seed);
def doubled(u) = u + u;
op noise(x: float32[*], seed: int64[]) -> (a: float32[*], b: float32[*], c: float32[*]) {
  a = x * fresh(seed);
  b = fresh(seed);
  c = doubled(uniform(seed));
}""")


@pytest.mark.parametrize("seed", [0, 7, -1, 2**40 + 3])
def test_each_uniform_is_a_stream_of_its_own_even_through_one_helper(seed, device):
    a, b, c = noise(torch.ones(3, 7, device=device), torch.tensor(seed, device=device))
    for stream, got in enumerate([a, b, c / 2]):
        assert_same(got, draws(seed, stream, 3, 7))


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        lambda x: x.repeat(1, 2, 2)[:, ::2, 1::2],
        lambda x: x[:1, :, :1].expand_as(x),
    ],
    ids=["dense", "permuted", "sliced", "broadcast"],
)
def test_a_draw_follows_the_row_major_index_in_any_layout_and_in_the_backward(lay_out, device):
    x, seed = lay_out(torch.ones(2, 5, 37, device=device)), torch.tensor(5)
    want = draws(5, 0, *x.shape)
    assert_same(noise(x, seed)[0], want)
    assert_same(gradients_of(lambda x: noise(x, seed)[0], x)[0], want)


sample = formulas.add("""
op sample(x: float32[..., H], w: float32[H], seed: int64[])
    -> (choice: int64[...], drawn: float32[...]) {
  u = uniform(seed);
  choice = argmax(u);
  drawn = (u * x * w)[choice];
}""")


def test_a_draw_is_the_same_in_each_pass_and_as_an_entry(device):
    x, w = torch.ones(6, 9, device=device), torch.ones(9, device=device)
    seed = torch.tensor(3, device=device)
    want = draws(3, 0, 6, 9)
    choice, drawn = sample(x, w, seed)
    assert_same(choice, want.argmax(-1))
    assert_same(drawn, want.amax(-1))
    x_grad, _ = gradients_of(lambda x, w: sample(x, w, seed)[1], x, w)
    assert_same(x_grad, want * (want == want.amax(-1, keepdim=True)))
