"""What training on slates adds: groups of adjacent rows, and the objective within a group.

May import `training.group_metrics`, `data` and the modules below it.
"""
