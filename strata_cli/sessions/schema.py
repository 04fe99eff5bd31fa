"""The tables of chats.sqlite, and how each version becomes the next.

A chat is a tree of messages, each of which has a number and names its parent's; `last_message` ends the version that
is shown. A message is a list of parts, in the order of their ids:

    kind          name          call_id         content
    text                                        text
    reasoning                                   text
    document      the file's                    its text
    picture       the file's                    its bytes
    tool_call     the tool's    the call's      the arguments, as JSON
    tool_result   the tool's    the call's      text, in a message whose role is "tool"; tool_error if the call failed

A chat with a part of any other kind is from a newer Strata, and is not opened.

A search is SQLite's own LIKE, with no index that would hold a second copy of deleted text. LIKE ignores the case of
ASCII letters only, so a part with other letters that have a case also has `folded`: its text in one case.
"""

import sqlite3

APPLICATION_ID = int.from_bytes(b"Strc")

# Each brings the schema from the version that is its index to the next. Released ones never change.
MIGRATIONS = (
    (
        "CREATE TABLE chats (id TEXT PRIMARY KEY, title TEXT NOT NULL, model TEXT NOT NULL,"
        " preferences TEXT NOT NULL, updated REAL NOT NULL, revision INTEGER NOT NULL)",
        "CREATE TABLE entries (chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL,"
        " role TEXT NOT NULL, text TEXT NOT NULL, reasoning TEXT NOT NULL, ending TEXT, PRIMARY KEY (chat, position))",
        "CREATE TABLE pictures (chat TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,"
        " FOREIGN KEY (chat, position) REFERENCES entries ON DELETE CASCADE)",
        "CREATE INDEX pictures_by_entry ON pictures (chat, position)",
    ),
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        "CREATE TABLE messages (id INTEGER PRIMARY KEY, chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,"
        " number INTEGER NOT NULL, parent INTEGER NOT NULL, role TEXT NOT NULL, model TEXT NOT NULL, ending TEXT,"
        " UNIQUE (chat, number))",
        "CREATE TABLE parts (id INTEGER PRIMARY KEY, message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,"
        " kind TEXT NOT NULL, name TEXT NOT NULL DEFAULT '', call_id TEXT NOT NULL DEFAULT '', folded TEXT,"
        " content BLOB NOT NULL)",
        "CREATE INDEX parts_by_message ON parts (message, kind)",
        "CREATE INDEX chats_by_time ON chats (updated)",
        "ALTER TABLE chats ADD COLUMN former_ids TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE chats ADD COLUMN last_message INTEGER NOT NULL DEFAULT 0",
        "UPDATE chats SET last_message = (SELECT count(*) FROM entries WHERE chat = chats.id)",
        # Version 1 knows only which model wrote a chat's last reply.
        "INSERT INTO messages SELECT entries.rowid, chat, position + 1, position, role,"
        " CASE WHEN role = 'assistant' AND position + 1 = last_message THEN model ELSE '' END, ending"
        " FROM entries JOIN chats ON chats.id = chat",
        "INSERT INTO parts (message, kind, content) SELECT id, 'reasoning', reasoning"
        " FROM messages JOIN entries ON entries.rowid = id WHERE reasoning != ''",
        "INSERT INTO parts (message, kind, content) SELECT id, 'picture', data FROM pictures"
        " JOIN messages ON messages.chat = pictures.chat AND number = position + 1 ORDER BY pictures.rowid",
        "INSERT INTO parts (message, kind, folded, content) SELECT id, 'text', folded(text), text"
        " FROM messages JOIN entries ON entries.rowid = id",
        "DROP TABLE pictures",
        "DROP TABLE entries",
    ),
)
VERSION = len(MIGRATIONS)

_FIRST_CHAT_COLUMNS = ["id", "title", "model", "preferences", "updated", "revision"]


def stored_version(database: sqlite3.Connection) -> int | None:
    """0 for an empty database, and None for another program's. Call it in a transaction."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if application := database.execute("PRAGMA application_id").fetchone()[0]:
        return version if application == APPLICATION_ID else None
    names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if version == 0 and not names:
        return 0
    # Version 1 has no application id, so it is known by its tables.
    columns = [name for (name,) in database.execute("SELECT name FROM pragma_table_info('chats')")]
    return 1 if version == 1 and columns == _FIRST_CHAT_COLUMNS and {"entries", "pictures"} <= names else None


def fold(text: str) -> str:
    """In one letter case, and without NUL, which LIKE takes for the end."""
    return text.casefold().replace("\0", " ")


def folded(text: str) -> str | None:
    """The value for the `folded` column. It is None where LIKE can search the text itself."""
    result = fold(text)
    return None if result.encode() == text.encode().lower() else result


def migrate(database: sqlite3.Connection, version: int) -> None:
    database.create_function("folded", 1, folded)
    for step in MIGRATIONS[version:]:
        for statement in step:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {VERSION}")
