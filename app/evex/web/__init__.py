"""Entrances over the network: ASGI routes and the Unix socket."""
