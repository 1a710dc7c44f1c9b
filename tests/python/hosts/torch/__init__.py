"""Ops in PyTorch: autograd, layers, torch.compile, export, and training on several devices."""
