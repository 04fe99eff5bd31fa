from hypothesis import given
from hypothesis import strategies as st

from strata_cli.engine.kv.index import PrefixIndex
from strata_cli.engine.kv.prefix import pack_tokens

tokens = st.lists(st.integers(-1, 1), min_size=1, max_size=7)


@given(st.lists(st.tuples(tokens, st.sets(st.integers(1, 7))), max_size=8), tokens, st.booleans())
def test_it_finds_what_trying_every_entry_would(entries, wanted, rewinds):
    def reusable(number):
        stored, checkpoints = entries[number]
        ends = range(len(stored) + 1) if rewinds else {0, len(stored), *checkpoints}
        return max(end for end in ends if end <= min(len(stored), len(wanted)) and stored[:end] == wanted[:end])

    index = PrefixIndex(rewinds=rewinds)
    for number, (stored, checkpoints) in enumerate(entries):
        index.add(number, "ours", pack_tokens(stored), [end for end in checkpoints if end <= len(stored)])
    index.add(-1, "theirs", pack_tokens(wanted), [])
    index.remove({0})
    length, found = index.best("ours", pack_tokens(wanted))
    assert length == max(map(reusable, range(1, len(entries))), default=0)
    assert not length or reusable(found) == length
