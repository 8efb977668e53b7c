"""Numba kernels: arrays in, arrays out.

Nothing here checks bounds. Callers validate ids, offsets and shapes first.

May import `system`, `arrays`, `errors`, `limits` and `version`. Inside, imports point down this
list: `compilation`; `solvers` and `embeddings`; `scoring` and `parsing`; `base`.
"""
