"""Our attention inside the models of other libraries."""
