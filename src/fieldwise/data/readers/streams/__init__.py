"""Streams of frames: Arrow streams and files, Polars queries, and iterators.

May import `data.base`, and the modules of `data.readers` that read frames.
"""
