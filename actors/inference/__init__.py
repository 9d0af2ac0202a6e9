"""The worker manager and its worker processes; models, images and engines."""
