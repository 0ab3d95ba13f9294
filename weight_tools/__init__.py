"""The `weight_tools` command line. Each command is a file here; the packages do their work."""
