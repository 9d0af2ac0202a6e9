"""`shoal train`: a classifier for the user's own classes, on this machine."""
