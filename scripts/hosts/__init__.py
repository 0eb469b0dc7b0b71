"""Run the real agent hosts against a scripted mock model, and check what Colibri records."""
