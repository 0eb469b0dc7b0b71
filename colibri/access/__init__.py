"""Principals, their roles, and the filters on what they read and write."""
