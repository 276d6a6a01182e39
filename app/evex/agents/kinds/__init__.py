"""One module for each kind of local agent. Its name is the `kind` in the config.

Each has `BACKEND`, which is called with the agent's id and the settings and returns a `Backend`.
"""
