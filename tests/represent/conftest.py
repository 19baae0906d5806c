import numpy as np
import pytest


@pytest.fixture
def photo():
    """Smooth, colourful and without any symmetry: 36 x 48 x 3."""
    y, x = np.mgrid[:36, :48]
    channels = 40 + 4 * x, 30 + 5 * y, 128 + 90 * np.sin(x / 9 + y / 13)
    return np.stack(channels, axis=-1).astype(np.uint8)


@pytest.fixture
def refusal():
    """The message with which a fitted tensorizer refuses a file. It must name the file."""

    def message(tensorizer, path):
        with pytest.raises(ValueError) as caught:
            tensorizer.transform([path])
        assert str(path) in str(caught.value)
        return str(caught.value).replace(str(path), "")

    return message
