from contextlib import asynccontextmanager

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.responder import LocalResponder
from strata_cli.sessions.tools.toolbox import ToolSettings
from strata_cli.tui import app as app_module
from strata_cli.tui.app import ChatApp
from tests.support.chat_user import User
from tests.support.scripted import ScriptedModel


@pytest.fixture
def chatting(home, monkeypatch):
    @asynccontextmanager
    async def start(*script, size=(100, 40), resume=False, tools=None, **model_options):
        model = ScriptedModel(*script, **model_options)
        monkeypatch.setattr(app_module, "open_responder", lambda *_: LocalResponder(model))
        async with ChatApp(Launch("scripted", EngineOptions(), resume=resume, tools=tools or ToolSettings())).run_test(
            size=size
        ) as pilot:
            user = User(pilot)
            await user.until(lambda: user.app.responder and not user.app.busy)
            yield user, model.engine

    return start
