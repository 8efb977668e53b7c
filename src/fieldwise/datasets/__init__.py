"""Sample data: a synthetic click log, and MovieLens.

May import `training` and what that may import.
"""

from fieldwise.datasets.clicks import ClickLog, LibffmWriter, make_clicks
from fieldwise.datasets.movielens import load_movielens

__all__ = ["ClickLog", "LibffmWriter", "load_movielens", "make_clicks"]
