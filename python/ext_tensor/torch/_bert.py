"""Finds out whether a Hugging Face embedding layer computes what our stand-in for it does.

Dozens of models have a layer with BERT's children, and some scale a term or shift the positions.
Their names don't tell, so both layers are run on a few tokens, with small children of our own.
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
_WIDTH = 4


def adopt(layer: nn.Module, model: nn.Module) -> None:
    """Gives a layer the children, buffers, hooks and settings of another."""
    for name, value in vars(model).items():
        vars(layer)[name] = copy.copy(value) if isinstance(value, (dict, set)) else value


def current_name(argument: str) -> str:
    return _EARLIER_NAMES.get(argument, argument)


def arguments_of(stock: nn.Module) -> list[str]:
    """The names of those that its `forward` takes, in order."""
    _, *params = inspect.signature(type(stock).forward).parameters.values()
    names = [param.name for param in params if param.kind != param.VAR_KEYWORD]
    for name in names:
        if current_name(name) not in ARGUMENTS:
            raise TypeError(f"{type(stock).__name__} takes {name}, which BERT's embeddings don't")
    return names


def check_parts(stock: nn.Module) -> None:
    children = [name for name, _ in stock.named_children()]
    parts = children + [name for name, _ in stock.named_parameters(recurse=False)]
    if {*parts, "token_type_embeddings"} != {*TABLES, "LayerNorm", "dropout"}:
        raise TypeError(
            f"BERT's embeddings have the layers {', '.join(TABLES)}, LayerNorm and dropout, but "
            f"{type(stock).__name__} has {', '.join(parts) or 'none'}"
        )


def first_difference(ours: nn.Module, stock: nn.Module) -> str | None:
    """The arguments of the first trial in which the two differ, or None."""
    pad = max(getattr(stock, "padding_idx", None) or 0, 0)
    with torch.device("cpu"), torch.no_grad():
        ours, theirs = _with_small_children(ours, pad), _with_small_children(stock, pad)
        for trial in _trials(arguments_of(stock), pad):
            try:
                wanted = type(theirs).forward(theirs, **trial)
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                if list(trial) == ["input_ids"]:
                    return "input_ids"
                continue  # so no model makes such a call
            got = type(ours).forward(ours, **trial)
            is_alike = isinstance(wanted, Tensor) and got.shape == wanted.shape
            if not (is_alike and torch.allclose(got, wanted)):
                return " and ".join(name for name, value in trial.items() if value is not None)
    return None


def _numbers(*shape: int, seed: int) -> Tensor:
    """Irregular, and drawn from no generator, whose state is the user's."""
    counted = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (counted**2 + seed).sin().view(shape)


def _with_small_children(layer: nn.Module, pad: int) -> nn.Module:
    twin = object.__new__(type(layer))
    adopt(twin, layer)
    for seed, name in enumerate(TABLES):
        if hasattr(layer, name):
            setattr(twin, name, nn.Embedding.from_pretrained(_numbers(pad + 32, _WIDTH, seed=seed)))  # type: ignore[no-untyped-call]
    twin.LayerNorm = nn.LayerNorm(_WIDTH, eps=1.0, dtype=torch.float64)  # with which scale matters
    twin.dropout = nn.Softsign()  # which shows where it stands, as a dropout in eval would not
    for name, buffer in layer.named_buffers(recurse=False):
        setattr(twin, name, _assumed(layer, name, buffer) if buffer.is_meta else buffer.cpu())
    return twin


def _assumed(layer: Any, name: str, buffer: Tensor) -> Tensor:
    """What a buffer that has no values yet will hold. Positions end at the table's last row."""
    if name != "position_ids":
        return torch.zeros(buffer.shape, dtype=buffer.dtype)
    end = getattr(layer.position_embeddings, "num_embeddings", buffer.shape[-1])
    return torch.arange(end - buffer.shape[-1], end).expand(buffer.shape)


def _trials(names: list[str], pad: int) -> Iterator[dict[str, Any]]:
    ids = pad + torch.tensor([[2, 0, 3], [4, 5, 0]])
    values = {
        "token_type_ids": torch.tensor([[0, 1, 1], [1, 0, 1]]),
        "position_ids": torch.tensor([[2, 0, 1], [1, 1, 2]]),
        "inputs_embeds": _numbers(2, 3, _WIDTH, seed=7),
        "cache_length": 1,
    }
    named = {name: values[current_name(name)] for name in names if name != "input_ids"}
    yield {"input_ids": ids}
    for name, value in named.items():
        yield {"input_ids": ids, name: value}
        for other in named if current_name(name) == "inputs_embeds" else ():
            yield {"input_ids": None, name: value, other: named[other]}
