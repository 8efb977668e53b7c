"""Kernels for the score of a row and for its gradient.

May import `kernels.base` and what that may import, but not `kernels.parsing`.
"""
