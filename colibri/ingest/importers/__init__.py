"""Importers for JSON Lines and for databases of the TypeScript Colibri."""
