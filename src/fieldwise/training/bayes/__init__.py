"""The Gibbs sampler. `sampler` states the model.

May import `training.settings`, `training.base` and what that may import, but not `training.sgd`.
"""
