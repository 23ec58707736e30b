"""A kernel that writes its operand. Triton needs it to be in a file."""

import triton
import triton.language as tl


@triton.jit
def halve(values, count: tl.constexpr):
    addresses = values + tl.arange(0, count)
    tl.store(addresses, tl.load(addresses) * 0.5)
