"""Seeded runs of real agents under faults of every kind, judged by what their Mains received."""
