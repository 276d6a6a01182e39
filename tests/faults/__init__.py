"""A seeded run of Child turns on the real OpenHands server, under faults of every kind."""
