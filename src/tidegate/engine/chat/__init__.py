"""Tool calls and reasoning: how a model is told of them, held to them, and read."""
