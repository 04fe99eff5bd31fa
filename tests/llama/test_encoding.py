from concurrent.futures import ThreadPoolExecutor

import pytest

from strata_cli.base.errors import RequestError
from strata_cli.llama.tile_encoding import Encoding
from tests.support.program import eventually


class Graph:
    """Runs nodes as ggml's scheduler does, until it is told that there are no more."""

    def __init__(self):
        self.nodes, self.endless, self.broke_off = 0, True, False

    def __call__(self, encoding):
        while self.endless:
            self.nodes += 1
            if encoding.on_node(asking=True) and not encoding.on_node(asking=False):
                self.broke_off = True
                return


def test_a_tile_is_encoded_only_in_its_turns():
    with ThreadPoolExecutor(1) as worker:
        encoding = Encoding(-1, worker, graph := Graph())
        eventually(lambda: graph.nodes == 4)
        assert not encoding.done and graph.nodes == 4
        eventually(lambda: encoding.advance(0.01))
        assert graph.nodes > 4 and not encoding.done
        graph.endless = False
        assert encoding.advance(60) and encoding.done and not graph.broke_off


def test_an_abandoned_tile_frees_the_encoder_and_an_error_reaches_the_caller():
    def refuse(_):
        raise RequestError("damaged")

    with ThreadPoolExecutor(1) as worker:
        first = Encoding(-1, worker, graph := Graph())
        eventually(lambda: graph.nodes)
        first.abandon()
        with pytest.raises(RequestError, match="damaged"):
            Encoding(-2, worker, refuse).advance(60)
    assert graph.broke_off
