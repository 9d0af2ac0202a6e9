"""What the client uses to plan workers, to check that inputs are still there, and to embed text."""
