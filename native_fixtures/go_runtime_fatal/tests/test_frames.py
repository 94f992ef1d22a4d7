import pytest
import vnc_driver  # At collection, so that the Go runtime is running before any worker is made.

FORMS = {"broken": vnc_driver.count_pixels, "fixed": vnc_driver.count_pixels_fixed}


@pytest.mark.parametrize("form", FORMS)
def test_a_noisy_frame_is_counted(form):
    assert FORMS[form](b"\x01" * 1024 * 768) == 1024 * 768


def test_a_calm_frame_is_counted():
    assert vnc_driver.count_pixels(b"\x80" * 100) == 12_800
