"""Children that are sessions of local agents, and Mains that are local hosts."""
