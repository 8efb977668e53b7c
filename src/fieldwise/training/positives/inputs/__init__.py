"""From a source of positives to an encoded `Log` in time order.

May import `training.preparation` and what that may import.
"""
