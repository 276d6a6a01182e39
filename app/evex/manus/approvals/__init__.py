"""Single-use approvals that only a person can give."""
