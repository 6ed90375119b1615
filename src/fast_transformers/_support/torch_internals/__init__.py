"""Every use of torch's private API, each with its reason and a test that fails if it changes."""
