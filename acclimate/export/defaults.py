"""What `acclimate export --help` shows. It imports nothing, so that help stays quick."""

DEFAULT_PRUNE_RATIO = 0.5
