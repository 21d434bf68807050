"""The default decides today what it decided when the recipe suite last checked it."""

import json

import pytest
from pytest import approx

from tests.callback.trajectories import FITS, PINNED


def assert_is_pinned(name, found):
    assert found == [approx(update, rel=1e-4) for update in json.loads(PINNED.read_text())[name]]


@pytest.mark.parametrize("name", FITS)
def test_a_fit_takes_its_pinned_course(name):
    assert_is_pinned(name, FITS[name]())
