"""What is known of engines: dialects, probes and discovery."""
