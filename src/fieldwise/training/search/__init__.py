"""Search, by validation loss, for the structure and the hyperparameters of a first fit.

May import `training.driver` and what that may import.
"""
