"""Count crosses in encoded rows, add them to training data, and screen candidates.

May import `training.preparation` and what that may import.
"""
