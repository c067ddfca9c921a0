"""Outputs that hold the time of their saving."""

import pytest
from matplotlib.figure import Figure

from roundpen.recording.comparison import _hold_the_same


@pytest.mark.parametrize("suffix", ["svg", "pdf"])
def test_a_chart_differs_by_what_it_shows_and_not_by_when_it_was_saved(tmp_path, monkeypatch, suffix):
    first, again, other = paths = [tmp_path / f"{name}.{suffix}" for name in "abc"]
    for second, (path, height) in enumerate(zip(paths, [2, 2, 3], strict=True)):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", str(second))
        figure = Figure()
        figure.subplots().scatter([1, 2], [1, height])
        figure.savefig(path)
    assert first.read_bytes() != again.read_bytes()
    assert (_hold_the_same(first, again), _hold_the_same(first, other)) == (True, False)
