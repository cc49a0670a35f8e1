"""Temporary files that take much space, and checkpoints in the working folder.

Only this process's own calls count. A listing of a folder would show other xdist workers' files.
"""

import os
from collections.abc import Iterable
from typing import Any

from pytest_torchguard.kinds.disk.left import Checkpoint, OnDisk, PrivateFolder, Temporary, is_empty_file, is_folder
from pytest_torchguard.kinds.disk.places import Place, Places, absolute, and_parents
from pytest_torchguard.kinds.fd.openings import Writes
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, OwnerScope, Tracked

__tracebackhide__ = True

_CHECKPOINT_ENDINGS = (".ckpt", ".pt", ".pth", ".pth.tar", ".safetensors", ".distcp")
_PRUNE_EVERY = _MOST_SETTLED = 1024


def _comes_from_tempfile(creation: Creation) -> bool:
    return bool(creation.stack) and os.path.basename(creation.stack[0][0]) == "tempfile.py"


class Disk(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._places = Places(context.options.root, context.options.runner_folders)
        self._threshold = context.options.size_threshold
        #: What the owners that are not finished have made, by path, and those of them that no poll has seen.
        self._made: dict[str, OnDisk] = {}
        self._new: list[OnDisk] = []
        #: The folders that wider fixtures have made. What tests write into one is that fixture's.
        self._of_fixtures: dict[str, OwnerScope] = {}
        self._prune_at = _PRUNE_EVERY

        self._writes = context.shared(Writes)
        self._writes.listen(self._file_begun)
        # tempfile, pathlib and shutil look these up in `os` at each call (cpython Lib/tempfile.py, shutil.py).
        context.patches.after("disk", os, "mkdir", self._folder_made)
        for name in "rename", "replace":
            context.patches.after("disk", os, name, self._renamed)
        context.imports.when_loaded("disk", "safetensors.torch", self._patch_safetensors)
        context.imports.when_loaded("disk", "torch", self._patch_torchscript)

    def _patch_safetensors(self, module: Any) -> None:
        # Every `save_file` goes through this, however it was imported (safetensors py_src/safetensors/torch.py).
        self.context.patches.after("disk", module, "serialize_file", self._saved_by_native_code)

    def _patch_torchscript(self, torch: Any) -> None:
        # `torch.jit.save` gives the path to these, which open it in native code (pytorch torch/jit/_script.py).
        for cls in torch._C.ScriptModule, torch._C.ScriptFunction:
            self.context.patches.after("disk", cls, "save", self._saved_by_native_code)

    def _saved_by_native_code(self, result: None, saved: object, filename: object, *args: Any, **kwargs: Any) -> None:
        self._file_begun(filename, is_checkpoint=True)

    def _folder_made(self, result: None, path: object, *args: object, dir_fd: object = None, **kwargs: object) -> None:
        if dir_fd is not None or not (path := absolute(path)) or self._places.of(path) is Place.MANAGED:
            return
        creation = self.context.creation()
        if creation.scope.owner.type == "fixture":
            self._of_fixtures[path] = creation.scope
        if _comes_from_tempfile(creation):
            self._add(PrivateFolder(path, creation, self._threshold))

    def _file_begun(self, path: object, is_checkpoint: bool) -> None:
        if not (path := absolute(path)):
            return
        if len(settled := self._writes.settled) < _MOST_SETTLED:
            settled.add(path)
        if (place := self._places.of(path)) is Place.MANAGED:
            return
        if not (is_checkpoint or is_empty_file(path)):
            return  # it adds to a file that was there before
        creation = self.context.creation()
        if _comes_from_tempfile(creation):
            place = Place.TEMPORARY
        self._add_file(path, place, creation, is_checkpoint)

    def _add_file(self, path: str, place: Place, creation: Creation, is_checkpoint: bool) -> None:
        if place is Place.TEMPORARY:
            self._add(Temporary(path, creation, self._threshold))
        elif place is Place.WORKING and (is_checkpoint or path.endswith(_CHECKPOINT_ENDINGS)):
            self._add(Checkpoint(path, creation))

    def _add(self, item: OnDisk) -> None:
        for path in and_parents(item.path):
            if (known := self._made.get(path)) and known.path == path and known.creation.scope.open:
                return  # it is counted already, by itself or with its folder
            if (scope := self._of_fixtures.get(path)) and scope.open:
                item.creation = Creation(scope, item.creation.stack)
        if item.creation.scope.open:
            self._made[item.path] = item
            self._new.append(item)
        if len(self._made) > self._prune_at:
            self._prune()

    def _prune(self) -> None:
        for path, item in list(self._made.items()):
            if not (item.creation.scope.open and item.alive()):
                self._made.pop(path, None)
                item.path = ""
        self._new = [item for item in self._new if item.path]
        self._writes.settled.clear()
        self._of_fixtures = {path: scope for path, scope in list(self._of_fixtures.items()) if scope.open}
        self._prune_at = 2 * len(self._made) + _PRUNE_EVERY

    def _renamed(self, result: None, src: object, dst: object, **folders: Any) -> None:
        """A careful saver writes under one name, and then moves the file or its whole folder into place."""
        old, new = absolute(src), absolute(dst)
        if any(fd is not None for fd in folders.values()) or not (old and new):
            return
        self._writes.settled.clear()
        moved = [old]
        if is_folder(new):
            moved += [path for path in list(self._made) if path.startswith(old + os.sep)]
        elif old not in self._made and new.endswith(_CHECKPOINT_ENDINGS) and self._places.of(new) is Place.WORKING:
            self._add(Checkpoint(new, self.context.creation()))
        for path in moved:
            if (item := self._made.pop(path, None)) and item.creation.scope.open:
                self._move(item, new + path.removeprefix(old))

    def _move(self, item: OnDisk, path: str) -> None:
        item.path, place = "", self._places.of(path)
        if not isinstance(item, PrivateFolder):
            self._add_file(path, place, item.creation, isinstance(item, Checkpoint))
        elif place is Place.TEMPORARY:
            self._add(PrivateFolder(path, item.creation, self._threshold))

    def poll(self) -> Iterable[Tracked]:
        self._writes.settled.clear()
        new, self._new = self._new, []
        return new


KIND = Kind(
    "disk",
    Disk,
    uses=("thread", "fd", "checkpoint"),
    counts_bytes=True,
    in_children="never",
    advice={
        "temporary": "Use the tmp_path fixture or `with tempfile.TemporaryDirectory():`, or remove it at the end.",
        "checkpoint_left": "Save under tmp_path, or call monkeypatch.chdir(tmp_path). The next run may resume from it.",
    },
)
