"""What runs now and then, so that nothing grows for ever."""
