"""A user of a Textual app."""

import asyncio
import functools

import pytest


def piloted(test):
    return functools.wraps(test)(lambda *arguments, **fixtures: asyncio.run(test(*arguments, **fixtures)))


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.02)

    async def sees(self, text):
        try:
            await self.until(lambda: text in self.screen)
        except TimeoutError:
            pytest.fail(f"{text!r} is not in:\n{self.screen}")
        await self.pilot.pause()  # for the rest of the same change to be drawn

    async def send(self, text, wait=True):
        self.app.composer.put(text)
        await self.pilot.press("enter")
        await self.pilot.pause()
        await self.until(lambda: not (wait and self.app.busy))
        await self.pilot.pause()

    @property
    def texts(self):
        return [entry.text for entry in self.app.chat.entries]
