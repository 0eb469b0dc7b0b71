"""Real agents and a peer for the OTLP receiver, run on loopback in a network namespace."""
