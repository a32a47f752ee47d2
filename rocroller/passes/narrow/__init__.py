"""Narrow operands: loading them compactly, and finding the matrix instruction that multiplies them."""
