"""The event log, and which host hears of what."""
