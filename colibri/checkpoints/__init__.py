"""The anchor directory, checkpoint signing and rollback detection."""
