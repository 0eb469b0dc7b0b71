"""The write path: requests are staged in a WriteBatch, which the Appender commits."""
