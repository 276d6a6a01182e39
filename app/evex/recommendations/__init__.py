"""Independent advice from several agents."""
