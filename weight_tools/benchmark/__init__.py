"""What `weight_tools bench` measures, and how."""
