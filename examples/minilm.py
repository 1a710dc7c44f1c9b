"""Runs, exports and fine-tunes MiniLM with our layers at both ends, beside the stock model.

EmbLayerNorm replaces three lookups, two adds and a LayerNorm; SequencePool takes the mean of each
sentence's tokens. Needs `transformers`, and for --onnx `onnxscript` and `onnxruntime`.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ext_tensor as et
import ext_tensor.onnx
import torch
import torch.nn.functional as F
from ext_tensor.torch import EmbLayerNorm, SequencePool
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch all afternoon.",
    "Interest rates rose.",
    "The central bank made borrowing more expensive again this quarter.",
]
# Questions and answers about a made-up office, which the model can't know before it is fine-tuned.
PAIRS = [
    ("The printer is jammed again.", "Ask Marta."),
    ("I forgot my password.", "Go up to the third floor."),
    ("We are out of coffee.", "Tell Oscar before noon."),
    ("My pay is late.", "Fill in the green form."),
    ("The roof leaks over my desk.", "Ring extension twelve."),
    ("Where can I park?", "Priya keeps the list."),
]
STEPS = 24
LEARNING_RATE = 2e-3
SCALE = 20  # from cosines to logits

EMBEDDING_TOLERANCE = 1e-5
# The two models add in different orders, so we allow a cosine to differ by 4 roundings. A logit
# then differs by SCALE times that, and the differences add up over the steps.
LOSS_TOLERANCE = 4 * torch.finfo(torch.float32).eps * SCALE * STEPS


class StockEncoder(nn.Module):
    """Gives one embedding for each sentence: the mean of its tokens, without the padding."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, batch: Any) -> Tensor:
        tokens: Tensor = self.bert(**batch).last_hidden_state
        mask: Tensor = batch["attention_mask"]
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class OurEncoder(nn.Module):
    """The same, with our embedding layer before the transformer and our pool after it."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        bert.embeddings = EmbLayerNorm.from_bert(bert.embeddings)
        self.bert = bert
        self.pool = SequencePool("average")

    def forward(self, batch: Any) -> Tensor:
        tokens, mask = self.bert(**batch).last_hidden_state, batch["attention_mask"]
        packed = tokens[mask.bool()]  # the sentences end to end, without padding
        offsets = F.pad(mask.sum(1).cumsum(0), (1, 0))  # where each starts, and the last one ends
        mean: Tensor = self.pool(packed, offsets)
        return mean


def fine_tune(encoder: nn.Module, batch: Any) -> Tensor:
    """Trains each question to be closest to its own answer, and gives each step's loss."""
    torch.manual_seed(0)  # so that dropout drops the same values in both models
    # SGD keeps the two models close. Adam would scale a gradient that is only rounding error up to
    # a full step, and they would drift apart.
    optimizer = torch.optim.SGD(encoder.train().parameters(), LEARNING_RATE)
    losses = []
    for _ in range(STEPS):
        questions, answers = F.normalize(encoder(batch)).chunk(2)
        loss = -(SCALE * questions @ answers.T).log_softmax(1).diagonal().mean()
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def export(encoder: nn.Module, batch: dict[str, Tensor], path: Path) -> None:
    """Writes an ONNX model that takes any number of sentences, of any length."""
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    torch.onnx.export(
        encoder,
        (),
        path,
        kwargs={"batch": batch},
        input_names=list(batch),
        dynamic_shapes={"batch": dict.fromkeys(batch, sizes)},
        verbose=False,
    )


def run_from_python(path: Path, batch: dict[str, Tensor]) -> Tensor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    ext_tensor.onnx.register(options)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    (embeddings,) = session.run(None, {name: x.cpu().numpy() for name, x in batch.items()})
    return torch.from_numpy(embeddings)


def run_from_c(program: Path, path: Path, batch: dict[str, Tensor]) -> Tensor:
    """Pipes the batch through onnx/run_model.c, in the text format that its comment describes."""
    lines = [[name, "int64", 2, *x.shape, *x.flatten().tolist()] for name, x in batch.items()]
    text = "\n".join(" ".join(map(str, line)) for line in lines)
    output = subprocess.check_output([program, path], input=text, text=True)
    _name, _dtype, _rank, rows, _width, *values = output.split()
    return torch.tensor(list(map(float, values))).view(int(rows), -1)


def require_close(what: str, ours: Tensor, stock: Tensor, tolerance: float) -> None:
    difference = (ours - stock).abs().max().item()
    print(f"Largest difference from the stock model's {what}: {difference:.1e}")
    if not difference <= tolerance:  # so that NaN fails too
        sys.exit(f"That is more than {tolerance:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a BERT model's name or folder")
    parser.add_argument(
        "--onnx",
        type=Path,
        metavar="PROGRAM",
        help="export the model, and run it from Python and from this build of onnx/run_model.c",
    )
    arguments = parser.parse_args()
    name, program = arguments.model, arguments.onnx
    device = "cuda" if et.gpu_count() and torch.cuda.is_available() else "cpu"

    bert = AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
    stock, ours = StockEncoder(bert).eval(), OurEncoder(copy.deepcopy(bert)).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)

    def tokenize(sentences: list[str]) -> Any:
        return tokenizer(sentences, padding=True, return_tensors="pt").to(device)

    with torch.no_grad():
        got, wanted = ours(tokenize(SENTENCES)), stock(tokenize(SENTENCES))
    unit = F.normalize(got)
    print(f"Cosine similarities, on {device}:")
    for row, sentence in zip((unit @ unit.T).tolist(), SENTENCES, strict=True):
        print(" ".join(f"{value:5.2f}" for value in row), "", sentence)
    require_close("embeddings", got, wanted, EMBEDDING_TOLERANCE)

    if program and not program.exists():
        print(f"SKIPPED: ONNX Runtime, as {program} was not built")
    elif program:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            path = Path(folder, "minilm.onnx")
            export(copy.deepcopy(ours).cpu(), dict(tokenize(SENTENCES).to("cpu")), path)
            # Each has another size and length than the batch that was exported.
            for sentences in SENTENCES[2:3], [" ".join(pair * 3) for pair in PAIRS]:
                batch = dict(tokenize(sentences))
                wanted = stock(batch).cpu()
                print("\nIn ONNX Runtime, on {} x {} tokens:".format(*batch["input_ids"].shape))
                got = run_from_python(path, batch)
                require_close("embeddings, from Python", got, wanted, EMBEDDING_TOLERANCE)
                got = run_from_c(program.absolute(), path, batch)
                require_close("embeddings, from C", got, wanted, EMBEDDING_TOLERANCE)

    batch = tokenize([question for question, _ in PAIRS] + [answer for _, answer in PAIRS])
    got, wanted = fine_tune(ours, batch), fine_tune(stock, batch)
    print("\nStep  Our loss     Stock")
    for step in range(STEPS):
        bar = "#" * int(40 * got[step] / got.max()) if got.isfinite().all() else ""
        print(f"{step:4} {got[step]:9.6f} {wanted[step]:9.6f}  {bar}")
    require_close("losses", got, wanted, LOSS_TOLERANCE)
    if not got[-1] < got[0] / 2:
        sys.exit("The loss did not fall by half.")


if __name__ == "__main__":
    main()
