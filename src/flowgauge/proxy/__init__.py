"""A pass-through to a model provider that accounts for every call, for clients in any language."""
