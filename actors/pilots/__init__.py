"""Nodes that are borrowed from a scheduler, from hosts over ssh, or from this machine."""
