"""A file a command. Each imports torch only inside its function, so that `--help` is quick."""
