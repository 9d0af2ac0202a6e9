"""The store: bytes, addressed by their SHA-256."""
