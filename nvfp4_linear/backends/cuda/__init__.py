"""What the NVIDIA backends share: everything about a kernel but its loads and its multiplies."""
