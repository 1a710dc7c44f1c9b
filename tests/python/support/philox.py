"""The random numbers that docs/formulas.md defines, in NumPy."""

import numpy as np

LOW = 2**32 - 1


def philox(key, counter):
    """Philox4x32-10. The counter is four words, or arrays of them, with the lowest first."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    low, high = key & LOW, key >> 32 & LOW
    for _ in range(10):
        of_a, of_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = of_c >> 32 ^ b ^ low, of_c & LOW, of_a >> 32 ^ d ^ high, of_a & LOW
        low, high = low + 0x9E3779B9 & LOW, high + 0xBB67AE85 & LOW
    return np.stack([a, b, c, d], axis=-1)


def uniform(seed, count, stream=0):
    """The first numbers of a stream."""
    words = philox(seed, [np.arange(-(-count // 4)), 0, stream, 0]).ravel()[:count]
    return ((words >> 8) / 2**24).astype(np.float32)
