"""Files and live cameras, to the frames and crops that an engine takes."""
