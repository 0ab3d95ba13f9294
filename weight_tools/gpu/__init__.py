"""This machine's GPU: diagnosing it, compiling for it and timing it."""
