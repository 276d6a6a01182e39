"""Manus, an agent behind a paid API, and the approvals that each request to it needs."""
