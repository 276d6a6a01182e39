"""Children and Mains that are conversations on an OpenHands agent server."""
