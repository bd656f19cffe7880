"""What is stored: usage, files and batches. All of it blocks, so the gateway calls it from threads."""
