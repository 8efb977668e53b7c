"""From files and in-memory tables to batches.

May import `data.base` and what that may import.
"""
