"""The values that every part of the core shares. They name no engine, route or queue."""
