"""What a checkpoint says about itself: its config, its layers' names and which are left alone."""
