"""Rules that do no I/O."""
