"""Keeps compiled code apart by the libraries that it was traced with.

PyTorch's disk cache knows an op only by name, and would give a rebuilt one its old shapes or its
old backward.
"""

import hashlib
import re

import torch.compiler.config

_digests: dict[str, str] = {}
_OURS = re.compile(r"(?:\+ext_tensor-[0-9a-f]{16})?$")


def note(namespace: str, digest: str) -> None:
    _digests[namespace] = digest
    refresh()


def refresh() -> None:
    """Each trace calls this too, as a user may set the tag, and each thread may have its own."""
    ours = hashlib.sha256(repr(sorted(_digests.items())).encode()).hexdigest()[:16]
    config = torch.compiler.config
    tag = _OURS.sub("", config.cache_key_tag) + f"+ext_tensor-{ours}"
    if tag != config.cache_key_tag:
        config.cache_key_tag = tag
