"""The `colibri` command."""
