"""Kernels for training: SGD, Gibbs sampling, weight deltas and Adam.

May import `kernels.scoring`, `kernels.parsing` and what those may import.
"""
