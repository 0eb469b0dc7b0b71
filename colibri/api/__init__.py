"""The Log facade and its runtime. The server, viewer and CLI reach a store through this package."""
