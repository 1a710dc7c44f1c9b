"""Keeps compiled code apart by the libraries that it was traced with.

PyTorch's disk cache knows an op only by name, and would give a rebuilt one its old shapes or its
old backward.
"""

import hashlib
import re

import torch.compiler.config

_digests: dict[str, str] = {}
_suffix = ""  # stands for them all
_OURS = re.compile(r"(?:\+ext_tensor-[0-9a-f]{16})?$")


def note(namespace: str, digest: str) -> None:
    global _suffix
    _digests[namespace] = digest
    joined = repr(sorted(_digests.items())).encode()
    _suffix = f"+ext_tensor-{hashlib.sha256(joined).hexdigest()[:16]}"
    refresh()


def refresh() -> None:
    """Each trace calls this too, as a user may set the tag, and each thread may have its own."""
    config = torch.compiler.config
    tag = _OURS.sub("", config.cache_key_tag) + _suffix
    if tag != config.cache_key_tag:
        config.cache_key_tag = tag
