"""The HTTP server that a team shares: a Starlette application run by uvicorn."""
