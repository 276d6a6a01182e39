"""Builds every object from the settings. It holds no policy."""
