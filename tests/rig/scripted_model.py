"""A model server for Codex that follows a script: argv[1] lists the tool calls, and argv[2] gets each request."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

steps = json.loads(sys.argv[1])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with open(sys.argv[2], "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\n")
        step = steps.pop(0) if steps else None
        if step:
            item = {"type": "function_call", "call_id": f"call{len(steps)}", **step}
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Finished."}]}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in (
            {"type": "response.created", "response": {"id": "r"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": "r"}},
        ):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", 8080), Handler)
open(sys.argv[2], "w").close()
server.serve_forever()
