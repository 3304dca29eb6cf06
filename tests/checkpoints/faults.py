from contextlib import contextmanager

import pytest

from predictor.errors import PredictorError


@contextmanager
def refused(pattern):
    """Expect a PredictorError of one line that matches `pattern`."""
    with pytest.raises(PredictorError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)
