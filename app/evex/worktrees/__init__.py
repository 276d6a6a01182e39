"""Checkouts, their environments, evidence, commits, checks and merges."""
