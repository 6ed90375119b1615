"""A pass both ways: as one native call, and by the modules' own code."""

from contextlib import contextmanager
from unittest.mock import patch

from fast_transformers._replay import passes
from fast_transformers.backends.native import launches


def as_one_call(model, *args, **options):
    before = launches.count
    y = model(*args, **options)
    assert launches.count - before == 1, "No replay ran."
    return y


def plainly(model, *args, **options):
    with patch.object(passes, "may_replay", lambda: False):
        return model(*args, **options)


@contextmanager
def recordings():
    """Yields a list with an entry for each recording that is attempted."""
    with patch.object(passes, "_record", wraps=passes._record) as record:
        yield record.call_args_list
