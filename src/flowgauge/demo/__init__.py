"""Example pipelines that run offline."""
