"""The stdio shim through which MCP hosts reach EVEX. It uses only the standard library."""
