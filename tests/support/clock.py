"""A clock for plans that a test can put forward, so that nothing waits for real."""

import asyncio
import os
import time

import pytest

from streamrec.plan import _file


class Clock:
    """A plan that sleeps puts it forward. `meanwhile` is called first, as what happens during the sleep."""

    def __init__(self):
        self.ahead, self._started = 0.0, time.time()
        self.pace = 1.0  # Of real time, which a loaded machine has much of.
        self.meanwhile = lambda: None

    def now(self):
        return self._started + (time.time() - self._started) * self.pace + self.ahead

    def advance(self, seconds):
        self.ahead += seconds

    async def sleep(self, seconds):
        self.meanwhile()
        self.advance(seconds)
        await asyncio.sleep(0)

    def stamp(self, path):
        """Make a file look as if it had been written now."""
        os.utime(path, (self.now(), self.now()))
        return path


@pytest.fixture
def clock(monkeypatch):
    controlled = Clock()
    monkeypatch.setattr(_file.clock, "now", controlled.now)
    monkeypatch.setattr(_file.clock, "sleep", controlled.sleep)
    return controlled
