"""The machine: processes, git, files and logs."""
