"""Adds a hash of the loaded libraries to the key of torch.compile's disk cache.

That cache knows an op only by its name. So after a library is rebuilt, it would serve code with the
op's old shapes or its old backward.
"""

import hashlib
import re

import torch.compiler.config

_digests: dict[str, str] = {}  # by namespace
_suffix = ""  # a hash of them all
_SUFFIX_PATTERN = re.compile(r"(?:\+ext_tensor-[0-9a-f]{16})?$")


def note(namespace: str, digest: str) -> None:
    """Records that a namespace of torch.ops now holds the library whose file has this hash."""
    global _suffix
    _digests[namespace] = digest
    joined = repr(sorted(_digests.items())).encode()
    _suffix = f"+ext_tensor-{hashlib.sha256(joined).hexdigest()[:16]}"
    refresh()


def refresh() -> None:
    """Puts our suffix at the end of the tag. Each trace calls this too, as a user may set the tag
    at any time, and each thread may have its own."""
    config = torch.compiler.config
    tag = _SUFFIX_PATTERN.sub("", config.cache_key_tag) + _suffix
    if tag != config.cache_key_tag:
        config.cache_key_tag = tag
