"""Integer arithmetic for block counts and padded sizes."""


def divide_up(dividend: int, divisor: int) -> int:
    """Return ceil(dividend / divisor), without floating-point arithmetic."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return divide_up(value, multiple) * multiple
