"""The live view, the metrics and the health check, served over HTTP."""
