"""Model folders on disk: finding, reading and writing them, for every command."""
