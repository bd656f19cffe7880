"""Traces, modelled engines, replay and reports: the same core in virtual time."""
