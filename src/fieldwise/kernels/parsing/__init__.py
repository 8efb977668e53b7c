"""Kernels that convert text to cells, numbers, keys and features.

May import `kernels.base` and what that may import, but not `kernels.scoring`.
"""
