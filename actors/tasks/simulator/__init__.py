"""Replays a trace of tasks on a cluster that exists only in virtual time."""
