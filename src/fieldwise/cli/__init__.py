"""The `fieldwise` command, with one module for each sub-command.

May import every other package. A command imports them when it runs, so that `--help` is fast.
"""
