"""Cameras, their turns, their saved states and what is known of them."""
