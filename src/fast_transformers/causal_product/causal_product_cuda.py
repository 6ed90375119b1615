"""Importable on every machine, and otherwise empty.

performer-pytorch and others use `CausalDotProduct` only if importing this module succeeds.
"""
