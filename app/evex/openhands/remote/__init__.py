"""Programs that run on the OpenHands server, on a bare Python. Each is sent whole, and imports nothing of ours."""
