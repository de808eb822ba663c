"""Measurements for the docs. See docs/performance.md."""
