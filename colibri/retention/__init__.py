"""Compaction, archiving, erasure and holds."""
