"""Evidence bundles and backups: format, export, verification and restore."""
