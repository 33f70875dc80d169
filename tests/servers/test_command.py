"""The command runs apart from the developer's own settings."""

import pytest


def test_nothing_that_points_at_a_cluster_is_inherited(monkeypatch, request):
    monkeypatch.setenv("KUBECONFIG", "mine")
    recommend = request.getfixturevalue("recommend")
    assert set(recommend.env) == {"PATH", "HOME", "LANG", "COLUMNS"}
    assert list(recommend.home.iterdir()) == list(recommend.cwd.iterdir()) == []


def test_a_failure_shows_its_stderr_where_json_was_expected(recommend):
    result = recommend("--no-such-option")
    assert result.code == 2
    with pytest.raises(AssertionError, match="no-such-option"):
        _ = result.json
