"""The `shoal` command: typer commands and rich views over `shoal.client`. Internal to Shoal.

Commands import the client only when they run, so that `shoal --help` is quick.
"""
