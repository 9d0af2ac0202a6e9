"""Not an actor: the pictures and the PyTorch networks that inference and training share."""
