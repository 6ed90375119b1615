"""Models that read one token at a time and carry a state, for generation."""
