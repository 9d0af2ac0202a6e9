"""The store's half of the Python API."""
