"""Traces, modelled engines and reports: the same core in virtual time."""
