"""The first pass over a source, and the encoder that is built from its statistics.

May import `data.encoding` and what that may import.
"""
