"""The learning process as the serving process sees it: its messages and its supervision."""
