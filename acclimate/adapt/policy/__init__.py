"""What to do about the evidence. Nothing here has a thread, a clock, a pipe or torch."""
