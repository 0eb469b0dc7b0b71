"""Storage: database connections, migrations, tables, files and the spool."""
