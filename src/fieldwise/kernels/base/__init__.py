"""Compilation and its cache, SIMD intrinsics, and the memory layout of factors.

May import `system`, `arrays`, `errors`, `limits` and `version`.
"""
