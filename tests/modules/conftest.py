import pytest

import fast_transformers.attention  # noqa: F401 (the built-in types must outlive the fixture)
from fast_transformers.attention_registry import AttentionRegistry


@pytest.fixture
def registry(monkeypatch):
    """The registry of parallel attentions, which forgets what the test registers."""
    for name, table in vars(AttentionRegistry).items():
        monkeypatch.setattr(AttentionRegistry, name, dict(table))
    return AttentionRegistry
