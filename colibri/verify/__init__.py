"""Verification of a store, a task or a session."""
