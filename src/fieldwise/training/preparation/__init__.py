"""From a source to `TrainingData`: profiling, planning, encoding and the validation split.

May import `training.sgd`, `training.bayes` and what those may import.
"""
