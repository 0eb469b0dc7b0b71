"""Tables derived from the log, which `replay` rebuilds."""
