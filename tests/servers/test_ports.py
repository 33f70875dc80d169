"""The ports that the tests' servers get."""

import random

from tests.servers.processes import free_port


def test_a_port_that_no_server_has_bound_yet_is_not_given_out_again(monkeypatch):
    taken, draw = free_port(), random.SystemRandom.randrange
    first_draws = [taken]
    monkeypatch.setattr(
        random.SystemRandom, "randrange", lambda *span: first_draws.pop() if first_draws else draw(*span)
    )
    assert free_port() != taken and not first_draws
