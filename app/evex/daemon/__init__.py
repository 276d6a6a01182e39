"""The serving process: its socket, stdio, reloading and upgrades."""
