"""The documented dropout mask, written independently of the kernels."""

import math

import numpy as np

_LOW_WORD = np.uint64(0xFFFFFFFF)
_32 = np.uint64(32)


def philox4x32_7(counter, key=(0, 0)):
    words = [np.asarray(word, np.uint64) for word in counter]
    for round_number in range(7):
        keys = [
            np.uint64((k + round_number * step) % 2**32) for k, step in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        ]
        first, second = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        words = [
            (second >> _32) ^ words[1] ^ keys[0],
            second & _LOW_WORD,
            (first >> _32) ^ words[3] ^ keys[1],
            first & _LOW_WORD,
        ]
    return np.stack(np.broadcast_arrays(*words), axis=-1)


def kept(shape, p, seed, first=0):
    """Which elements survive, for a tensor whose first element has the global index `first`."""
    count, seed = math.prod(shape), seed % 2**64
    blocks = np.arange(first // 8, (first + count) // 8 + 1, dtype=np.uint64)
    words = philox4x32_7([blocks & _LOW_WORD, blocks >> _32, seed % 2**32, seed >> 32])
    fields = words.astype("<u4").view("<u2").ravel()[first % 8 :][:count].astype(np.int64)
    return (fields >= math.floor(float(np.float32(p)) * 2**16 + 0.5)).reshape(shape)
