"""A layout says what a snapshot's working folders start with. The files themselves are blobs, kept by hash.

layouts/KEY/items.json  a plan of the snapshot's files, links and folders
layouts/KEY/head.json   what is borrowed from the project, which each launch looks at afresh
"""

from __future__ import annotations

import os
from typing import Any

from ..files import below, draft_name, encode, parents_of, read_json, remove, write_file
from ..host import Host
from ..wire import Call, Json, Refusal
from .blobs import put_blobs

# ["folder"], ["link", target], ["blob", hash, is_executable, time in ms] or ["copy", source path, source stamp].
Item = list[Any]
# By path in the working folder. It names every folder that it uses.
Plan = dict[str, Item]
FOLDER: Item = ["folder"]


def add_item(plan: Plan, path: str, item: Item) -> None:
    """Does nothing where a folder would replace a file or the reverse, or where the path leads through a link."""
    missing = []
    for parent in parents_of(path):
        if parent in plan:
            if plan[parent] != FOLDER:
                return
            break
        missing.append(parent)
    if path not in plan or (plan[path] == FOLDER) == (item == FOLDER):
        plan.update(dict.fromkeys(missing, FOLDER))
        plan[path] = item


def has_layout(host: Host, call: Call) -> bool:
    try:
        os.utime(host.path("layouts", call.args["key"]))
    except FileNotFoundError:
        return False
    return True


def _save_layout(host: Host, key: str, items: list[Any], head: Json) -> None:
    plan: Plan = {}
    for path, item in items:
        below("", path)
        add_item(plan, path, item)
    borrowed = {*head["borrowed"], *head["borrowed_whole"]}
    # Code in a data root, or a write root in an ignored folder, must not be covered by what is borrowed around it.
    overlaps = {
        path: item == FOLDER
        for path, item in plan.items()
        if path in borrowed or not borrowed.isdisjoint(parents_of(path))
    }
    layout = host.path("layouts", key)
    draft = draft_name(layout)
    try:
        os.makedirs(draft)
        write_file(os.path.join(draft, "items.json"), encode(plan))
        write_file(os.path.join(draft, "head.json"), encode({**head, "overlaps": overlaps}))
        os.rename(draft, layout)
    except OSError:
        remove(draft)
        if not os.path.isdir(layout):
            raise
        os.utime(layout)


def put_layout(host: Host, call: Call) -> None:
    _save_layout(host, call.args["key"], call.args["items"], call.args["head"])


def amend_layout(host: Host, call: Call) -> bool:
    """Makes a layout from an earlier one, whose blobs it replaces. The body has the new blobs.

    `blobs` has an item for each file that is new or changed, and None for one that is gone. `others` has all the links
    and folders. False if the host no longer has the earlier layout.
    """
    earlier = read_json(host.path("layouts", call.args["earlier"], "items.json"))
    if earlier is None:
        return False
    put_blobs(host, call)
    files = {**{path: item for path, item in earlier.items() if item[0] == "blob"}, **dict(call.args["blobs"])}
    items = [(path, item) for path, item in files.items() if item]
    if len(items) != call.args["blob_count"]:
        return False  # Something else had covered a file of the earlier layout.
    _save_layout(host, call.args["key"], [*items, *call.args["others"]], call.args["head"])
    return True


def snapshot_gone() -> Refusal:
    return Refusal("HOST_ERROR", "the code snapshot is no longer on the host", "Try again.")


def read_layout(host: Host, key: str, part: str) -> Json:
    found = read_json(host.path("layouts", key, f"{part}.json"))
    if found is None:
        raise snapshot_gone()
    return found
