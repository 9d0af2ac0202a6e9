"""Commented example configuration files, installed as package data."""
