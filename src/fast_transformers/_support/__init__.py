"""What every tier needs, and that knows nothing of attention."""
