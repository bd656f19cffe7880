"""Traces: when requests came and how long they were, never their text."""
