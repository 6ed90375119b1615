"""Every use of torch's private API, each with its reason and a test that fails if it changes.

The names come through `private_names`, so that the package runs without any of them.
"""
