"""Runs and fine-tunes SmolLM2 with the formulas of ops/llama.op, beside the stock model.

They replace every RMSNorm, residual add and SwiGLU, and the loss. Needs `transformers`.
"""

import argparse
import copy
import sys
from typing import Any

import ext_tensor as et
import torch
from llama_layers import IGNORE_INDEX, swap_layers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
# Facts about a made-up island, which the model can't know yet. They differ in length, so the batch
# has padding for the loss to ignore.
TEXTS = [
    "The ferry to Orsholm leaves at ten past six, except on Thursdays, when the pilot keeps bees.",
    "Orsholm has one bakery, and it is run by Ingrid Valo.",
    "The lighthouse on Orsholm was painted green in 1974, after a vote that ended in a tie.",
    "Every spring the people of Orsholm count their goats twice.",
]
STEPS = 8
LEARNING_RATE = 2e-3  # at 1e-2 the loss jumps about, and a rounding error grows with every step

# The two models add in different orders, so their results differ by rounding. We allow 4 roundings
# for each layer, relative to the largest value.
ERROR_PER_LAYER = 4 * torch.finfo(torch.float32).eps


def answer(model: Any, tokenizer: Any) -> str:
    """The model's reply to QUESTION."""
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    (tokens,) = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    return str(tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def fine_tune(model: Any, batch: Any) -> Tensor:
    """Trains the model on one batch, and gives each step's loss."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
    # SGD keeps the two models close. Adam would scale a gradient that is only rounding error up to
    # a full step, and they would drift apart.
    optimizer = torch.optim.SGD(model.train().parameters(), LEARNING_RATE)
    losses = []
    for _ in range(STEPS):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def require_close(what: str, ours: Tensor, stock: Tensor, layers: int) -> None:
    difference = (ours - stock).abs().max().item()
    allowed = ERROR_PER_LAYER * layers * stock.abs().max().item()
    print(f"The {what} are within {difference:.1e} of the stock model's; {allowed:.1e} is allowed.")
    if not difference <= allowed:  # so that NaN fails too
        sys.exit("That is too much.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=MODEL, help="a Llama chat model's name or folder"
    )
    name = parser.parse_args().model
    device = "cuda" if et.gpu_count() and torch.cuda.is_available() else "cpu"

    stock: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours = swap_layers(copy.deepcopy(stock.to(device)))
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    layers = stock.config.num_hidden_layers

    print(f"{name}, with our ops in its {layers} layers, on {device}:")
    print(f"> {QUESTION}\n{answer(ours, tokenizer)}\n")
    with torch.no_grad():
        require_close("logits", ours(**batch).logits, stock(**batch).logits, layers)

    got, wanted = fine_tune(ours, batch), fine_tune(stock, batch)
    print("\nStep  Our loss     Stock")
    for step in range(STEPS):
        bar = "#" * int(40 * got[step] / got.max()) if got.isfinite().all() else ""
        print(f"{step:4} {got[step]:9.6f} {wanted[step]:9.6f}  {bar}")
    require_close("losses", got, wanted, layers)
    if not got[-1] < got[0] * 0.75:
        sys.exit("The loss did not fall by a quarter.")


if __name__ == "__main__":
    main()
