"""From a `Batch` to `Rows`: the encoders, the target, and storage for encoded rows.

May import `data.readers` and what that may import.
"""
