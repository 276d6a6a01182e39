"""The rules of workboards. They do no I/O."""
