"""Parameters with their encoder: scoring, ranking, explaining, and the model file.

May import `data` and what that may import. Only the module `model` refers to `Model`; the others
take a `Scorer`.
"""
