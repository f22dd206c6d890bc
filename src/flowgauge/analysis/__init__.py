"""Pure functions from telemetry to conclusions. Nothing here does I/O."""
