"""The parts of a `Catalogue`: its ids, embeddings, filters and similarities.

May import the modules of `model` other than `model` and `ranking`, and what those may import.
"""
