"""Columns with types that text lacks: those of Arrow and Parquet, structs, dicts and maps.

May import `data.base` and `data.readers.column_conversion`. Callers import the modules that need
pyarrow only when they meet Arrow data.
"""
