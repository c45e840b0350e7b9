"""What a camera has shown: its scenes, their drift and shift, and the frames to learn from."""
