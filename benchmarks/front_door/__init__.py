"""Overflow, usage and batches at full size. docs/performance.md has the figures."""
