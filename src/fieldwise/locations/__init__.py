"""Paths that may be URLs of any file system that fsspec knows. Only a URL imports fsspec.

May import `streams` and what that may import.
"""
