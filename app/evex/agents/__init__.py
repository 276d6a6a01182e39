"""The list of agents from the config, and the kinds that run them."""
