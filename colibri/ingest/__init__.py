"""Capture and import: hooks, the proxy, the decorator and file importers."""
