"""Ops in ONNX Runtime: exported models, hand-written nodes, and sessions."""
