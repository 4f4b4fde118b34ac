import pytest

from benchmarks import published


@pytest.mark.parametrize("name", ["abalone", "segment"])
def test_published_results_are_reproduced(data_folder, x64, name):
    ours, plain, flagged = published.measure(name, trials=10).mean(axis=0)
    assert ours == pytest.approx(plain, rel=1e-6)
    assert ours == pytest.approx(published.PUBLISHED[name][2], rel=0.03)
    assert not flagged
