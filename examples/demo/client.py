"""Runs one inference task through MCP, with nothing but the standard library: python3 client.py TEXT"""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

META = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
server = subprocess.Popen(["gpubroker", "serve", "--stdio"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def call(tool: str, **arguments: object) -> Any:
    assert server.stdin and server.stdout
    params = {"name": tool, "arguments": arguments, "_meta": META}
    print(
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}), file=server.stdin, flush=True
    )
    result = json.loads(server.stdout.readline())["result"]
    if result.get("isError"):
        sys.exit("{code}: {message} {hint}".format(**result["structuredContent"]))
    return result["structuredContent"]


node = max(call("list_nodes")["nodes"], key=lambda node: node["gpus_free"])
handle = call("reserve_node", node_id=node["id"], ttl_seconds=60)["handle"]
task_id = call("dispatch_inference", handle=handle, payload={"text": sys.argv[1]})["task_id"]
print(call("get_result", task_id=task_id, wait_sec=30)["output"], end="")
call("release_node", handle=handle)
