"""Manus's rules. They do no I/O."""
