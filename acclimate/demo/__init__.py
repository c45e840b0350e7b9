"""The frozen and the adapting model side by side, while weather rolls in."""
