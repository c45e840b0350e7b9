"""The serving loop, its cameras, their saved states and their status."""
