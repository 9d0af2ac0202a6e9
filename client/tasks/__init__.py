"""Tasks and graphs of them."""
