"""Content storage: plain rows, compressed blocks and archive files, behind `ContentStore`."""
