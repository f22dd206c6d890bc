"""Pipelines on real models. See docs/examples.md."""
