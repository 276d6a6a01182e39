"""Children that are sessions of local agents."""
