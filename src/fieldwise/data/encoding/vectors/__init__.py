"""Read a column of dense vectors, and project each to a few valued entries.

May import `data.base` and what that may import.
"""
