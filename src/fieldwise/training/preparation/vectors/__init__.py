"""Learn the projection of each vector column from a sample of the training rows.

`data.encoding.vectors.projection` defines a projection. May import the modules of
`training.preparation` that do not import this package, and what those may import.
"""
