"""Evidence gathered while the tests run, which can name the cause of a bad exit without a replay."""

import atexit
import functools
from types import FunctionType, MethodType

from pytest_torchguard.blame.monitor import Monitor
from pytest_torchguard.shutdown.mailbox import Evidence, ExitManifest
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.tracked import UNOWNED, Creation


class EvidenceCollector:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._context = monitor.context
        #: Who registered each exit callback. None if several owners did, which proves nothing.
        self._callbacks: dict[object, Creation | None] = {}
        self._context.patches.after("exit", atexit, "register", self._registered)

    def _registered(self, callback: object, /, *args: object, **kwargs: object) -> None:
        creation = self._context.creation()
        self._remember(id(callback), creation)
        while type(callback) in (functools.partial, MethodType):
            callback = callback.func if isinstance(callback, functools.partial) else callback.__func__  # type: ignore[attr-defined]
        if type(callback) is FunctionType:
            self._remember((callback.__code__.co_filename, callback.__code__.co_name), creation)

    def _remember(self, key: object, creation: Creation) -> None:
        earlier = self._callbacks.setdefault(key, creation)
        if earlier is not None and earlier.scope.owner != creation.scope.owner:
            self._callbacks[key] = None

    def _evidence(self, creation: Creation | None) -> Evidence | None:
        # If a test set an import off, only a replay can tell which test that has to be.
        if creation is None or creation.scope is UNOWNED or creation.scope.is_import:
            return None
        sources = self._context.sources
        return Evidence(creation.scope.owner, sources.origin(creation.stack), sources.frames(creation.stack))

    def add_to(self, manifest: ExitManifest) -> None:
        context = self._context
        manifest.callbacks = {key: self._evidence(creation) for key, creation in self._callbacks.items()}
        for thread in unmocked.threads():
            evidence = self._evidence(context.thread_creations.get(thread))
            if evidence and thread.ident and not thread.daemon:
                manifest.threads[thread.ident] = evidence
        left = [item.creation for item in context.alive(self._monitor.known())]
        for creation in left:
            if (composite := creation.composite) and (instance := composite.ref()) is not None:
                if composite.reported or composite.type.kind in context.options.kinds_off:
                    manifest.reported |= {id(instance), composite.file}
                elif evidence := self._evidence(creation):
                    manifest.objects[id(instance)] = evidence
        creations = [*left, *filter(None, self._callbacks.values())]
        manifest.suspects = {creation.scope.owner.name for creation in creations}
