"""The embedded continuous-batching engine."""
