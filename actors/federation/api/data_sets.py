"""Opening a folder of training data, for `shoal train`. It imports NumPy, so it is kept apart."""

from shoal.actors.federation.data.datasets import DataSet, open_set

__all__ = ["DataSet", "open_set"]
