"""What an op needs while torch.compile, torch.export or the ONNX exporter traces it.

rewrite.py       decides whether a call must change, and has the two variants of an op
aoti.py          changes for AOTInductor
onnx.py          turns a call into an ONNX node
write_copies.py  has an op write copies of its `mut` inputs
cache_tag.py     keeps PyTorch's disk cache from serving code for an older library
"""
