"""The PostgreSQL backend. It is imported only for a PostgreSQL address."""
