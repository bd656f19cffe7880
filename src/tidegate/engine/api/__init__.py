"""The engine's OpenAI-compatible HTTP API."""
