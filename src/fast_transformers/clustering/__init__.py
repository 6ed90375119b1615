"""Clustering of hashed vectors."""
