"""ONNX Runtime's fused EmbedLayerNormalization as a peer on the CPU."""

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from .case import Case, as_list, check_elementwise
from .timing import ROUNDS, wall_times


def time_fused_embedding(case: Case) -> float | None:
    """Microseconds for an emb_layernorm case, or None for any other op.

    The kernel takes only float32 tables and int32 ids, so it gets copies in those dtypes.
    """
    if case.op != "emb":
        return None
    (words, positions, token_types), tables, scale, bias = case.operands
    ids = {"words": words, "kinds": token_types, "positions": positions}
    weights = {f"weight{k}": each.float().numpy() for k, each in enumerate([*tables, scale, bias])}
    node = helper.make_node(
        "EmbedLayerNormalization",
        ["words", "kinds", *weights, "", "positions"],  # with no mask
        ["y", "mask_index"],
        domain="com.microsoft",
        epsilon=1e-5,
    )
    graph = helper.make_graph(
        [node],
        "embedding",
        [helper.make_tensor_value_info(name, TensorProto.INT32, words.shape) for name in ids],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    feed = {name: each.int().numpy() for name, each in ids.items()}
    check_elementwise(torch.from_numpy(session.run(["y"], feed)[0]), *as_list(case.ours()))
    # It is timed alone, and not in turn with the other contestants: its idle threads and OpenMP's
    # both spin, and would take cores from each other.
    return wall_times({"fused": lambda: session.run(["y"], feed)}, ROUNDS)["fused"]
