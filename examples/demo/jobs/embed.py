"""An inference workload: a payload comes in on stdin, and a small embedding of its text goes out on stdout."""

import json
import math
import re
import sys
import zlib

DIMENSIONS = 16

payload = json.load(sys.stdin)
text = payload.get("text", payload.get("prompt", payload)) if isinstance(payload, dict) else payload
words = re.findall(r"\w+", (text if isinstance(text, str) else json.dumps(text)).lower())
vector = [0.0] * DIMENSIONS
for word in words:
    digest = zlib.crc32(word.encode())
    vector[digest % DIMENSIONS] += 1 if digest & DIMENSIONS else -1
length = math.hypot(*vector) or 1
print(json.dumps({"words": len(words), "embedding": [round(value / length, 4) for value in vector]}))
