"""The table of operations, which every entrance shares."""
