"""Children and their messages."""
