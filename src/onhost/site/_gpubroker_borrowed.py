"""Replaces a working folder's links to the project's own files by private ones, just before the job changes them."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DRAFT_SUFFIX = ".gpubroker-draft"


class Borrowed:
    """`base` is where the host has the project. A borrowed link leads to its own relative path there."""

    def __init__(self, folder: str, base: str, is_writable: "Callable[[str], bool]") -> None:
        self.folder = folder
        self.base = base
        self.is_writable = is_writable

    def is_laid_link(self, link: str) -> bool:
        try:
            return link.startswith(self.folder + "/") and os.readlink(link) == self.base + link[len(self.folder) :]
        except OSError:
            return False

    def _source_of(self, link: str) -> "str | None":
        """None for anything but a borrowed link. A write root's link is not one."""
        if not self.base or not self.is_laid_link(link) or self.is_writable(os.path.realpath(link)):
            return None
        return os.readlink(link)

    def _replace(self, link: str, build: "Callable[[str, str], object]") -> None:
        if not self._source_of(link):
            return
        import fcntl

        # Several ranks of a job may get here at once.
        lock = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:
                pass  # Some cluster file systems have no locks.
            source = self._source_of(link)
            if source:
                draft = f"{link}.{os.getpid()}{DRAFT_SUFFIX}"
                build(source, draft)
                if os.path.isdir(draft) or not os.path.exists(draft):
                    os.unlink(link)
                if os.path.exists(draft):
                    os.rename(draft, link)
        finally:
            os.close(lock)

    def open_folder(self, link: str) -> None:
        """A link to a folder becomes a real one, with a link for each entry."""

        def build(source: str, draft: str) -> None:
            os.mkdir(draft)
            for name in os.listdir(source) if os.path.isdir(source) else []:
                os.symlink(f"{source}/{name}", f"{draft}/{name}")

        if not os.path.isfile(link):
            self._replace(link, build)

    def open_parents(self, path: str) -> None:
        if path.startswith(self.folder + "/"):
            at = self.folder
            for part in path[len(self.folder) + 1 :].split("/")[:-1]:
                at += "/" + part
                self.open_folder(at)

    def make_private(self, path: str, keep_content: bool) -> None:
        def build(source: str, draft: str) -> None:
            if keep_content and os.path.exists(source):
                import shutil

                shutil.copy2(source, draft)

        self.open_parents(path)
        if os.path.isdir(path):
            self.open_folder(path)
        else:
            self._replace(path, build)

    def open_subfolders(self, folder: str) -> None:
        """os.walk and Path.rglob do not follow links, and would skip a borrowed data set in silence."""
        if not (folder + "/").startswith(self.folder + "/") or not os.path.isdir(folder):
            return
        for name in os.listdir(folder):
            link = f"{folder}/{name}"
            if name.startswith(".") or not self._source_of(link) or not os.path.isdir(link):
                continue
            if not any(os.path.exists(f"{link}/{sign}") for sign in ("pyvenv.cfg", "conda-meta")):
                self.open_folder(link)
