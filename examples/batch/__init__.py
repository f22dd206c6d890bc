"""A LangGraph fan-out that extracts RDF facts with a local model and validates them with pySHACL."""
