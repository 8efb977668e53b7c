"""The HTTP server.

The main process copies the model and the items into a private directory whenever their files change
(`snapshot_publisher`). Each worker memory-maps the model (`snapshot_reader`), and handles
requests with it (`app`). It passes the expensive ones to a process of its own (`batch_process`).

May import `progress`, the adapters (`torch`, `distributed`, `interop`, `datasets`), `training` and
what that may import.
"""
