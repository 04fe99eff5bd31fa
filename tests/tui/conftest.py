from contextlib import asynccontextmanager

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.responder import LocalResponder
from strata_cli.tui import app as app_module
from strata_cli.tui.app import ChatApp
from tests.support.chat_user import User
from tests.support.scripted import ScriptedModel


@pytest.fixture
def chatting(home, monkeypatch):
    @asynccontextmanager
    async def start(*script, size=(100, 40), resume=False, **model_options):
        model = ScriptedModel(*script, **model_options)
        monkeypatch.setattr(app_module, "open_responder", lambda *_: LocalResponder(model))
        async with ChatApp(Launch("scripted", EngineOptions(), resume=resume)).run_test(size=size) as pilot:
            user = User(pilot)
            await user.until(lambda: user.app.responder)
            yield user, model.engine

    return start
