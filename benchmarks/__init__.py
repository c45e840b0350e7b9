import acclimate  # noqa: F401 (first, as it switches off ONNX Runtime's telemetry)
