"""The flowgauge process: OTLP receivers, the HTTP API and Studio."""
