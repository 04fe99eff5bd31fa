"""Settings that the user wrote and that have no effect: tables of config.toml for no pack, and misnamed variables."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import PurePath

from strata_cli.base.config_file import read_config, table_heading
from strata_cli.base.errors import StrataError
from strata_cli.base.settings import misnamed_variables
from strata_cli.packs.moves import successor_of
from strata_cli.packs.names import renamed_to, resolve_name
from strata_cli.packs.shards import model_stem
from strata_cli.packs.store import Store, name_from_title


def _pack_meant(heading: str, store: Store) -> str | None:
    try:
        if name := renamed_to(heading, store) or resolve_name(heading, store):
            return name
    except StrataError:  # it means a model that has no pack, or several
        pass
    file_name = PurePath(heading).name
    title = model_stem(file_name) if file_name.endswith(".gguf") else file_name
    return next(iter(get_close_matches(name_from_title(title), store.names(), 1)), None)


def idle_tables(store: Store) -> Iterator[str]:
    """Such a table is no error, since it may be for a pack that is yet to be made."""
    for heading in read_config().packs:
        if store.has(heading) and not successor_of(heading, store):
            continue
        meant = _pack_meant(heading, store)
        advice = f'Did you mean [packs."{meant}"]?' if meant else "It needs a name that `strata models` lists."
        yield f"{table_heading(heading)} applies to no pack.\n{advice}"


def idle_settings(store: Store) -> list[str]:
    """For each, a line that names it and a line of advice."""
    return [*idle_tables(store), *misnamed_variables()]
