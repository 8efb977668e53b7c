"""Split scores into the contributions of fields and of pairs of fields.

May import the modules of `model` that a `Scorer` needs, `data`, and what that may import.
"""
