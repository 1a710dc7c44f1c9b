"""Liger, a library of Triton kernels for training LLMs, as a peer: plain functions over its ops.

They use its default settings. It is imported at the first call, so a machine without it loses only
this peer. Several of its kernels write a gradient over an input, or over the incoming gradient.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

WIDEST_ROW = 65536  # its norms and its SwiGLU refuse wider rows
IGNORE_INDEX = -100  # the target that marks a row to skip; PyTorch's default


def liger_module(module: str) -> Any:
    return importlib.import_module(f"liger_kernel.ops.{module}")


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    return liger_module("rms_norm").LigerRMSNormFunction.apply(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
    return liger_module("fused_add_rms_norm").LigerFusedAddRMSNormFunction.apply(
        x, residual, weight, eps
    )


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    return liger_module("layer_norm").LigerLayerNormFunction.apply(x, weight, bias, eps)


def softmax(x: Tensor) -> Any:
    return liger_module("softmax").LigerSoftmaxFunction.apply(x)


def swiglu(gate: Tensor, up: Tensor) -> Any:
    return liger_module("swiglu").LigerSiLUMulFunction.apply(gate, up)


def mean_cross_entropy(logits: Tensor, target: Tensor) -> Any:
    """Liger's own entry point, which waits for the GPU. The loss is in float32, as ours is."""
    function = liger_module("cross_entropy").LigerCrossEntropyFunction
    defaults = None, IGNORE_INDEX, 0.0, 0.0, "mean", None, False, False, False
    return function.apply(logits, target, *defaults, torch.float32)[0]


class CapturableCrossEntropy(torch.autograd.Function):
    """Each row's loss, from Liger's kernels with the settings that it gives them on Hopper.

    Liger's own wrapper counts and checks the targets on the CPU, which a CUDA graph can't capture.
    Leaving that out only saves it time. If the logits need a gradient, the forward writes it over
    them, and the backward scales it in place by each row's incoming gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        module, (rows, width) = liger_module("cross_entropy"), logits.shape
        loss = logits.new_empty(rows, dtype=torch.float32)  # no row is ignored, so all are written
        module.liger_cross_entropy_kernel[(rows,)](
            X_ptr=logits,
            X_stride=logits.stride(0),
            Y_ptr=target,
            Y_stride=1,
            weight_ptr=None,
            loss_ptr=loss,
            z_loss_ptr=None,
            loss_stride=1,
            token_accuracy_ptr=None,
            token_accuracy_stride=0,
            predicted_tokens_ptr=None,
            predicted_tokens_stride=0,
            n_cols=width,
            n_non_ignore=rows,
            sum_non_ignore_weight=rows,
            weight_sum=0.0,
            ignore_index=IGNORE_INDEX,
            lse_square_scale=0.0,
            label_smoothing=0.0,
            reduction="none",
            softcap=None,
            RETURN_Z_LOSS=False,
            RETURN_TOKEN_ACCURACY=False,
            RETURN_PREDICTED_TOKENS=False,
            BLOCK_SIZE=min(module.MAX_FUSED_SIZE, 1 << (width - 1).bit_length()),
            HAS_WEIGHT=False,
            HAS_SOFTCAPPING=False,
            HAS_GRADIENTS=logits.requires_grad,
            num_warps=32,
        )
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, None]:
        scale_rows = liger_module("cross_entropy").cross_entropy_backward
        return scale_rows(*ctx.saved_tensors, loss_grad, in_place=True), None


def cross_entropy(logits: Tensor, target: Tensor) -> Any:
    return CapturableCrossEntropy.apply(logits, target)  # type: ignore[no-untyped-call]
