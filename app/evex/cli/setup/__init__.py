"""Registers EVEX with MCP hosts, by editing files that belong to other programs, and takes that back."""
