"""Online inference: the gateway, and the HTTP routes in front of it."""
