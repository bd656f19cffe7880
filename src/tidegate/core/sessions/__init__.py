"""Coding agents' sessions: whose turn a request is, and whose history an engine should keep."""
