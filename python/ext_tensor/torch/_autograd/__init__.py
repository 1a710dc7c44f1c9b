"""Adds calls of ops to PyTorch's autograd graph. The backward of the op `f` is the op `f_grad`.

PyTorch's own `register_autograd` would not do: it fails under torch.func, and drops tangents.

    dispatched.py  the node for a call that goes through the dispatcher
    direct.py      a quicker node, for a call that skips it
    node.py        what both keep of a call, and how they compute gradients from that

ext_tensor/_backward.py plans each backward, and defines the word *entry*.
"""
