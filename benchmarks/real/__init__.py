"""Predicted against measured gains, on the real models in `examples/`."""
