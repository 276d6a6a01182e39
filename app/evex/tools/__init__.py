"""The MCP tool table, which every entrance shares."""
