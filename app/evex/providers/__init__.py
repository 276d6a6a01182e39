"""Where Children live."""
