"""From files and frames to encoded rows.

A `Source` yields `Batch`es of raw `Cells`. One pass makes a `Profile`, from which the `Encoder` is
built; a second pass, over a cache of the batches, encodes each to `Rows`.

May import `losses`, `kernels` and what that may import. Inside, imports point down this list:
`negatives`, `caching` and `profiling`, `encoding`, `readers`, `base`, `spec`.
"""
