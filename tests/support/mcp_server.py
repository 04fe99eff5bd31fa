"""A small MCP server that can die and hang. It uses no SDK, so that it starts at once.

It logs its process id, each call and each cancellation to the file that its first argument names.
"""

import json
import os
import sys
import time

TOOLS = ("echo", "die", "wait", "freeze", "environment", "picture", "fail")


def log(line):
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        print(line, file=file)


def text(content, **more):
    return {"content": [{"type": "text", "text": content}], **more}


def call(name, arguments):
    log(f"call {name}")
    if name == "die":
        sys.exit("out of luck")
    if name == "freeze":
        time.sleep(600)
    return {
        "echo": text(arguments.get("text", "") * arguments.get("times", 1), **arguments.get("beside", {})),
        "environment": text(json.dumps({"folder": os.getcwd(), **os.environ})),
        "picture": {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]},
        "fail": text("No such file", isError=True),
    }.get(name)


def answer(method, given):
    if method == "initialize":
        about = {"name": "test", "version": "1"}
        return {"protocolVersion": given["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        names, more = (TOOLS[3:], {}) if given.get("cursor") else (TOOLS[:3], {"nextCursor": "rest"})
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}
    return call(given["name"], given.get("arguments", {}))


def main():
    log(f"start {os.getpid()}")
    print("A banner where only JSON belongs", flush=True)
    for message in map(json.loads, sys.stdin.buffer):
        reply = {"jsonrpc": "2.0", "id": message.get("id")}
        if message["method"] == "notifications/cancelled":
            log("cancelled")
        elif message["method"] in ("initialize", "tools/list", "tools/call"):
            if result := answer(message["method"], message.get("params") or {}):
                print(json.dumps(reply | {"result": result}), flush=True)
        elif "id" in message:
            print(json.dumps(reply | {"error": {"code": -32601, "message": "Method not found"}}), flush=True)


class Setup:
    """This server in an mcp.json, and what it has logged."""

    def __init__(self, folder, others=None, **settings):
        folder.mkdir(exist_ok=True)
        self.file, self._log = folder / "mcp.json", folder / "mcp.log"
        self.entry = {"command": sys.executable, "args": ["-S", __file__, str(self._log)], **settings}
        self.file.write_text(json.dumps({"mcpServers": {"test": self.entry, **(others or {})}}))

    def logged(self, kind):
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        return [line.partition(" ")[2] for line in lines if line.startswith(kind)]


def calling(name, **arguments):
    """A call as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


if __name__ == "__main__":
    main()
