"""Split the input of a distributed run into shards, which are read into Ray's object store.

May import `data` and what that may import.
"""
