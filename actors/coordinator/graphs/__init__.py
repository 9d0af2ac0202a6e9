"""The coordinator's part in graphs of tasks: their state, and which task runs where."""
