"""The checks of `evex doctor`."""
