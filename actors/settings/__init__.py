"""The cluster's settings: a small table of text in the log."""
