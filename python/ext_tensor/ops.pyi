# Written by `ext-tensor list --stub`.
from collections.abc import Sequence
from typing import Any

def cast(x: Any, dtype: Any, *, out: Any = None) -> Any: ...
def cast_grad(x: Any, y_grad: Any, dtype: Any, *, out: Any = None) -> Any: ...
def elementwise_add(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_add_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def elementwise_div(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_div_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def elementwise_max(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_max_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def elementwise_min(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_min_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def elementwise_mul(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_mul_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def elementwise_pow(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_pow_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def elementwise_sub(x: Any, y: Any, axis: int = -1, *, out: Any = None) -> Any: ...
def elementwise_sub_grad(
    x: Any, y: Any, z_grad: Any, axis: int = -1, *, out: Any = None
) -> tuple[Any, Any]: ...
def emb_layernorm(
    ids: Sequence[Any],
    tables: Sequence[Any],
    scale: Any,
    bias: Any,
    eps: float = 1e-05,
    *,
    out: Any = None,
) -> Any: ...
def emb_layernorm_grad(
    ids: Sequence[Any],
    tables: Sequence[Any],
    scale: Any,
    bias: Any,
    y_grad: Any,
    eps: float = 1e-05,
    *,
    out: Any = None,
) -> tuple[list[Any], Any, Any]: ...
def embedding_pool(
    ids: Sequence[Any],
    offsets: Sequence[Any],
    tables: Sequence[Any],
    weights: Sequence[Any] | None = None,
    *,
    pool_types: Sequence[str],
    table_of: Sequence[int] = [],
    pad_value: float = 0.0,
    out: Any = None,
) -> Any: ...
def embedding_pool_grad(
    ids: Sequence[Any],
    offsets: Sequence[Any],
    tables: Sequence[Any],
    y_grad: Any,
    weights: Sequence[Any] | None = None,
    *,
    pool_types: Sequence[str],
    table_of: Sequence[int] = [],
    out: Any = None,
) -> tuple[list[Any], list[Any]]: ...
def embedding_pool_sparse_grad(
    ids: Sequence[Any],
    offsets: Sequence[Any],
    tables: Sequence[Any],
    y_grad: Any,
    weights: Sequence[Any] | None = None,
    *,
    pool_types: Sequence[str],
    table_of: Sequence[int] = [],
    out: Any = None,
) -> tuple[list[Any], list[Any], Any]: ...
def prelu(
    x: Any, alpha: Any, mode: str = "all", data_format: str = "NCHW", *, out: Any = None
) -> Any: ...
def prelu_grad(
    x: Any,
    alpha: Any,
    y_grad: Any,
    mode: str = "all",
    data_format: str = "NCHW",
    *,
    out: Any = None,
) -> tuple[Any, Any]: ...
def quantized_elementwise(
    x: Any,
    y: Any,
    fn: str,
    x_scale: float,
    y_scale: float,
    out_scale: float,
    axis: int = -1,
    *,
    out: Any = None,
) -> Any: ...
def sequence_pool(
    x: Any, offsets: Any, pool_type: str = "average", pad_value: float = 0.0, *, out: Any = None
) -> Any: ...
def sequence_pool_concat(
    xs: Sequence[Any],
    offsets: Sequence[Any],
    pool_types: Sequence[str],
    pad_value: float = 0.0,
    *,
    out: Any = None,
) -> Any: ...
def sequence_pool_concat_grad(
    xs: Sequence[Any],
    offsets: Sequence[Any],
    y_grad: Any,
    pool_types: Sequence[str],
    *,
    out: Any = None,
) -> list[Any]: ...
def sequence_pool_grad(
    x: Any, offsets: Any, y_grad: Any, pool_type: str = "average", *, out: Any = None
) -> Any: ...
