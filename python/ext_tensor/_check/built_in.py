"""Hints for the built-in ops whose arguments must agree in ways that a declaration can't say."""

from typing import Any

import numpy as np

# The most elements in the rows that a slot looks up, or in its result. The budget limits only the
# inputs, and these may be far larger than any input.
MAX_ELEMENTS = 2**17


def embedding_pool_inputs(
    rng: np.random.Generator, ids: Any, offsets: Any, tables: Any, weights: Any, table_of: Any
) -> dict[str, Any] | None:
    """Gives each slot a table, ids within that table, and offsets that cover those ids."""
    if not ids or not tables:
        return None
    if table_of or len(tables) != len(ids):
        table_of = rng.integers(len(tables), size=len(ids)).tolist()
    valid: dict[str, Any] = {"ids": [], "offsets": [], "table_of": table_of}
    for drawn, entries, k in zip(ids, offsets, table_of or range(len(ids)), strict=True):
        rows, width = tables[k].shape
        if len(entries) * width > MAX_ELEMENTS:
            return None
        count = min(len(drawn), MAX_ELEMENTS // max(width, 1)) if rows and len(entries) > 1 else 0
        bounds = np.sort(rng.integers(count + 1, size=len(entries)))
        bounds[-1], bounds[0] = count, 0
        valid["ids"].append(rng.integers(max(rows, 1), size=count))
        valid["offsets"].append(bounds)
    if weights:
        valid["weights"] = [
            np.resize(w, len(i)) for w, i in zip(weights, valid["ids"], strict=True)
        ]
    return valid


def embedding_pool_sparse_grad_inputs(
    rng: np.random.Generator, y_grad: Any, pool_types: Any, **lookups: Any
) -> dict[str, Any] | None:
    """There is no op embedding_pool_sparse to take a y_grad from, so this shapes one too."""
    valid = embedding_pool_inputs(rng, **lookups)
    if valid is None:
        return None
    widths = [lookups["tables"][k].shape[1] for k in valid["table_of"] or range(len(pool_types))]
    return valid | {"y_grad": np.resize(y_grad, (len(y_grad), sum(widths)))}
