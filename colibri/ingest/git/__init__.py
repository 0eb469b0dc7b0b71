"""Observe a session's Git working trees at turn boundaries. Tool-call hooks never import this."""
