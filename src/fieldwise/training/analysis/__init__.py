"""What an evaluation adds to the overall metrics: a comparison with a baseline, and segments.

May import `training.differences`, `training.metrics`, `model` and what those may import.
"""
