"""The rules of Missions. They do no I/O."""
