"""A batch pipeline that extracts facts from documents. Its model and its gazetteer are simulated."""
