"""Real coding agents through the gateway. `python -m benchmarks.coding_agents --help` says how."""
