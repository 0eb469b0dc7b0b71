"""A seeded fault-injection campaign. Each part returns its counts or raises on failure."""
