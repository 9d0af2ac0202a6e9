"""Pilots: nodes that are borrowed for a while."""
