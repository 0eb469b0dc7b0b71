"""A log on a team server: the table of its methods, the HTTP client and the facade."""
