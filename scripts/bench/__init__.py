"""Benchmarks. Every function marked `@benchmark` in a module here is run."""
