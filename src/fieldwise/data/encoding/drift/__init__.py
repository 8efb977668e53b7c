"""Compare the values of scored rows with those of training.

May import `encoder`, `rows`, `transforms` and `vocabulary` of `data.encoding`, and what those may
import.
"""
