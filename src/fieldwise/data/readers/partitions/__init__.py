"""Data sets of several files: listing them, their `key=value` directories, and selecting parts.

May import the modules of `data.readers` other than `files`, and what those may import.
"""
