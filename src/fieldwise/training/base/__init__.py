"""What the solvers share: their input and interfaces, the epoch loop, and checkpoints.

May import `training.slates`, `training.metrics`, `model` and what that may import.
"""
