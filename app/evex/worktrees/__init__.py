"""Checkouts and what can be read from them."""
