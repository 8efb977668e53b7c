"""Raw cells, `Batch` and `Source`.

May import `data.spec`, `losses`, `kernels` and what that may import.
"""
