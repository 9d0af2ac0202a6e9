"""`python -m shoal.cli` is `shoal`."""

from .main import main

main()
