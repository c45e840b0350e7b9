"""Sample frames to INT8 ranges, gate thresholds and a confidence temperature."""
