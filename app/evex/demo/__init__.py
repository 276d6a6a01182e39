"""A real OpenHands server and a scripted model, for the demo and the tests."""
