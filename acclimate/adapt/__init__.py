"""Turns the frames that a camera serves into norm states. Start reading at `loop.py`."""
