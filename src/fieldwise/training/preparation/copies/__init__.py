"""Find rows that are copies of others, and leave them out.

May import the modules of `training.preparation` below `loading`, and what those may import.
"""
