"""The stochastic gradient solver. `solver` shows how its parts fit together.

May import `training.settings`, `training.base` and what that may import, but not `training.bayes`.
"""
