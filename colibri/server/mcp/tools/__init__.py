"""The tools. Every `@tool` in a module of this package is registered."""
