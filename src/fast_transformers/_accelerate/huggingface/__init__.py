"""The routes for the modules of transformers. Only a model that comes from it imports these."""
