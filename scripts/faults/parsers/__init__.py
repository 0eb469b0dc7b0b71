"""Fuzz cases, one for each parser. A case mutates a valid input and classifies the result."""
