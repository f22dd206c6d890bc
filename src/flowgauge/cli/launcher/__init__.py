"""The parts of `flowgauge run`."""
