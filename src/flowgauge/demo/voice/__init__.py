"""A voice agent on real queues, with simulated devices and models, and one fault of the user's choosing."""
