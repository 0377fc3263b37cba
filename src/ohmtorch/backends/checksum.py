"""The checksum of a tensor: the sum of word·factor(index) over its int32 words, modulo 2**64.

A change of one word always changes it. Any other change is missed with a probability near 2**-31.
"""


def compute_word_factor(index: int) -> int:
    """Return a hash of `index` that is odd and below 2**31.

    Each back end compiles this function, for 32-bit or for 64-bit integers.
    """
    mixed = (index * 0x2C1B3C6D) & 0x7FFFFFFF
    mixed = ((mixed ^ (mixed >> 15)) * 0x297A2D39) & 0x7FFFFFFF
    return (mixed ^ (mixed >> 13)) | 1
