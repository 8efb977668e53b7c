"""A worker's HTTP layer: connection timeouts, authentication, request queues and the API docs.

May import the modules of `serving` except `app` and `server`, and what those may import.
"""
