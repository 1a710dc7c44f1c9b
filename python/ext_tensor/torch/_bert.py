"""Finds out whether a Hugging Face embedding layer computes what our stand-in for it does.

Dozens of models have a layer with BERT's children, but some scale a term or shift the positions,
and their names don't say so. So both layers are run on a few tokens, with small children in place
of the real ones, and the results are compared. Below, `stock` is the model's own layer.
"""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

TABLES = "word_embeddings", "token_type_embeddings", "position_embeddings"
ARGUMENTS = "input_ids", "token_type_ids", "position_ids", "inputs_embeds", "cache_length"
_EARLIER_NAMES = {"past_key_values_length": "cache_length", "input_embeds": "inputs_embeds"}
_WIDTH = 4  # of the small tables


def adopt(layer: nn.Module, model: nn.Module) -> None:
    """Gives a layer the children, buffers, hooks and settings of another."""
    for name, value in vars(model).items():
        vars(layer)[name] = copy.copy(value) if isinstance(value, (dict, set)) else value


def current_name(argument: str) -> str:
    """The name that transformers now gives an argument of `forward`."""
    return _EARLIER_NAMES.get(argument, argument)


def arguments_of(stock: nn.Module) -> list[str]:
    """The names of the arguments of its `forward`, in order. Raises if one is not BERT's."""
    _, *params = inspect.signature(type(stock).forward).parameters.values()
    names = [param.name for param in params if param.kind != param.VAR_KEYWORD]
    for name in names:
        if current_name(name) not in ARGUMENTS:
            raise TypeError(f"{type(stock).__name__} takes {name}, which BERT's embeddings don't")
    return names


def check_parts(stock: nn.Module) -> None:
    """Raises unless the layer's children and parameters are BERT's. Token types may be missing."""
    children = [name for name, _ in stock.named_children()]
    parts = children + [name for name, _ in stock.named_parameters(recurse=False)]
    if {*parts, "token_type_embeddings"} != {*TABLES, "LayerNorm", "dropout"}:
        raise TypeError(
            f"BERT's embeddings have the layers {', '.join(TABLES)}, LayerNorm and dropout, but "
            f"{type(stock).__name__} has {', '.join(parts) or 'none'}"
        )


def first_difference(ours: nn.Module, stock: nn.Module) -> str | None:
    """The names of the arguments in the first trial call on which the two differ, or None."""
    pad = max(getattr(stock, "padding_idx", None) or 0, 0)
    with torch.device("cpu"), torch.no_grad():
        ours, theirs = _with_small_children(ours, pad), _with_small_children(stock, pad)
        for trial in _trials(arguments_of(stock), pad):
            try:
                wanted = type(theirs).forward(theirs, **trial)
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                if list(trial) == ["input_ids"]:
                    return "input_ids"
                continue  # the stock layer fails on this call, so no model makes it
            got = type(ours).forward(ours, **trial)
            is_alike = isinstance(wanted, Tensor) and got.shape == wanted.shape
            if not (is_alike and torch.allclose(got, wanted)):
                return " and ".join(name for name, value in trial.items() if value is not None)
    return None


def _irregular_numbers(*shape: int, seed: int) -> Tensor:
    """They come from no random generator, so the user's random state is untouched."""
    counted = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (counted**2 + seed).sin().view(shape)


def _with_small_children(layer: nn.Module, pad: int) -> nn.Module:
    """A shallow copy of a layer, with small float64 tables on the CPU."""
    small = object.__new__(type(layer))
    adopt(small, layer)
    for seed, name in enumerate(TABLES):
        if hasattr(layer, name):
            table = _irregular_numbers(pad + 32, _WIDTH, seed=seed)
            setattr(small, name, nn.Embedding.from_pretrained(table))  # type: ignore[no-untyped-call]
    # With so large an eps, the norm does not hide a layer that scales the whole sum.
    small.LayerNorm = nn.LayerNorm(_WIDTH, eps=1.0, dtype=torch.float64)
    # A dropout in eval mode changes nothing, so it would not show at which step it is applied.
    small.dropout = nn.Softsign()
    for name, buffer in layer.named_buffers(recurse=False):
        setattr(
            small, name, _assumed_values(layer, name, buffer) if buffer.is_meta else buffer.cpu()
        )
    return small


def _assumed_values(layer: Any, name: str, buffer: Tensor) -> Tensor:
    """The values to assume for a buffer on the meta device: positions that end at the table's last
    row, or else zeros."""
    if name != "position_ids":
        return torch.zeros(buffer.shape, dtype=buffer.dtype)
    end = getattr(layer.position_embeddings, "num_embeddings", buffer.shape[-1])
    return torch.arange(end - buffer.shape[-1], end).expand(buffer.shape)


def _trials(names: list[str], pad: int) -> Iterator[dict[str, Any]]:
    """The keywords of each trial call: the ids alone, the ids with each other argument, and
    inputs_embeds in place of the ids."""
    ids = pad + torch.tensor([[2, 0, 3], [4, 5, 0]])
    values = {
        "token_type_ids": torch.tensor([[0, 1, 1], [1, 0, 1]]),
        "position_ids": torch.tensor([[2, 0, 1], [1, 1, 2]]),
        "inputs_embeds": _irregular_numbers(2, 3, _WIDTH, seed=7),
        "cache_length": 1,
    }
    named = {name: values[current_name(name)] for name in names if name != "input_ids"}
    yield {"input_ids": ids}
    for name, value in named.items():
        yield {"input_ids": ids, name: value}
        for other in named if current_name(name) == "inputs_embeds" else ():
            yield {"input_ids": None, name: value, other: named[other]}
