"""The rules of talking to Manus."""
