"""Tidegate, HAProxy at the right cap, and no limit, in front of real engines."""
