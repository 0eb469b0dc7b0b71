"""External evidence: C2SP witnesses and RFC 3161 timestamp authorities."""
