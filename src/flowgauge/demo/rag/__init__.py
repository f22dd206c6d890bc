"""A help desk for a bicycle shop: FastAPI over SQLite full-text search, with a simulated model."""
