"""Agents that play sessions in a closed loop: each waits for its answer before it sends the next turn."""
