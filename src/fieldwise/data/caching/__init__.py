"""Read a source once, and serve further passes from a compact copy of its batches.

May import `data.encoding` and what that may import.
"""
