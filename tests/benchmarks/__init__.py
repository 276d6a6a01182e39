"""EVEX and each baseline, measured in turn in one run. `scripts/benchmark` runs them."""
