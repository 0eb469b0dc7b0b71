"""Read-only queries: records, sessions, search, proofs and file history."""
