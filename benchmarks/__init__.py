"""Whole processes, measured side by side. docs/benchmarks.md gives the method and figures."""
