"""Questions about Python, answered from its language reference by three local models."""
