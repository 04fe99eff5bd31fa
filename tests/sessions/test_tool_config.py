import json
import os
import sys

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.sessions.tools.config import read_servers
from strata_cli.sessions.tools.programs import filled_in, find_program

ARGUMENTS = ["-y", "C:\\notes", "http://a/*b*/", "x,]", "8"]
PLAIN = json.dumps({"mcpServers": {"files": {"command": "npx", "args": ARGUMENTS}}}, indent=2)
SAME = {
    "a byte order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "comments": PLAIN.replace("{\n", '{ // "a"\n/* b,\n} */').encode(),
    "trailing commas": PLAIN.replace('"8"', '"8", // last').replace("\n  }", ",\n  },").encode(),
    "no-break spaces": PLAIN.replace("  ", "\u00a0").encode(),
    "a number": PLAIN.replace('"8"', "8").encode(),
    "VS Code's": PLAIN.replace("mcpServers", "servers").replace('"command"', '"type": "stdio", "command"').encode(),
    "nulls": PLAIN.replace('"command"', '"env": null, "Command"').encode(),
    "a disabled one": PLAIN.replace('"files"', '"old": {"Disabled": "true"}, "files"').encode(),
}
WRONG = {
    '{"mcpServers": {"a": {"command": "C:\\Users\\a.exe"}}}': r"line 1, column 37(.|\n)*Windows path",
    '{"mcpServers": {"a": {"command": "C:\\tools\\node.exe"}}}': "Windows path",
    "/* a\nb */ {“mcpServers”: {}}": r"line 2(.|\n)*straight double quotes",
    '"mcpServers": {}': "whole file should look like",
    '{"a": {"command": "b"}}': 'one object called "mcpServers"',
    '{"mcpServers": {"a": {"command": "b"}, "a": {"url": "c"}}}': '"a" twice',
    '{"mcpServers": {"a": {"command": "b", "args": "-y c"}}}': 'wrong "args": it should be a valid list',
    '{"mcpServers": {"a": {"comand": "b"}}}': 'either a "command" or a "url"',
    '{"mcpServers": {"a": {"url": "b", "type": "ws"}}}': 'wrong "type"',
    '{"mcpServers": {"a": "b"}}': "is not an object",
    "[" * 10**5: "nests too deeply",
    '"' + '\\"' * 10**5: "not valid JSON",
    "": "It is empty",
    "```json\n{}\n```": "backticks",
}


@pytest.mark.parametrize("form", SAME)
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "mcp.json").write_bytes(SAME[form])
    (server,) = read_servers([tmp_path / "mcp.json"])
    assert (server.name, server.entry.command, server.entry.args, server.ignored_keys) == (
        "files",
        "npx",
        ARGUMENTS,
        [],
    )


@pytest.mark.parametrize("text", WRONG, ids=lambda text: ascii(text[:60]))
def test_a_mistake_is_named(tmp_path, text):
    (tmp_path / "mcp.json").write_text(text, encoding="utf-8")
    with pytest.raises(StrataError, match=WRONG[text]):
        read_servers([tmp_path / "mcp.json"])


def test_only_the_users_own_file_is_read_unless_another_is_named(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mcp.json", ".mcp.json"):
        (tmp_path / name).write_text(PLAIN)
    assert read_servers([]) == []
    home.mkdir()
    (home / "mcp.json").write_text(PLAIN.replace("files", "mine"))
    assert [[server.name for server in read_servers(files)] for files in ([], [".mcp.json"])] == [["mine"], ["files"]]
    with pytest.raises(StrataError, match="Both"):
        read_servers(["mcp.json", ".mcp.json"])


def test_variables_are_filled_in_and_a_missing_one_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "${HOME}")
    monkeypatch.delenv("ABSENT", raising=False)
    monkeypatch.chdir(tmp_path)
    text = "${TOKEN} ${env:TOKEN} ${ABSENT:-x}${ABSENT:-} $TOKEN ${workspaceFolder}"
    assert filled_in(text) == f"${{HOME}} ${{HOME}} x $TOKEN {tmp_path}"
    with pytest.raises(StrataError, match="ABSENT is not set"):
        filled_in("${ABSENT}")


@pytest.mark.parametrize(("platform", "program"), [("linux", "npx"), ("win32", "npx.cmd")])
def test_a_program_in_the_current_folder_is_not_taken(tmp_path, monkeypatch, platform, program):
    for folder in ("current", "bin"):
        (tmp_path / folder).mkdir()
        for name in ("npx", "npx.cmd"):
            (tmp_path / folder / name).touch(0o755)
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.setenv("PATHEXT", ".exe;.cmd")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        found = find_program("npx", tmp_path, os.pathsep.join([".", "", str(tmp_path / "bin")]))
    assert found == tmp_path / "bin" / program
