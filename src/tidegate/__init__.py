"""An OpenAI-compatible gateway that keeps LLM serving responsive under overload."""
