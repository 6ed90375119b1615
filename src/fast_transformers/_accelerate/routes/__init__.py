"""Changing what one module does, and no other, in a way that can be undone."""
