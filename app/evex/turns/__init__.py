"""Turns of agents, and the sessions that join them."""
