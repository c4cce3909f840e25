"""Loads each model of a study once, on first use.

`Method.fit` takes a `ModelRuntime` and passes each part only the objects that it needs.
"""

from functools import cached_property
from typing import Self

from lifemem_local.config.settings import Settings
from lifemem_local.core.progress import Progress
from lifemem_local.inference.server import Server
from lifemem_local.memory.embedding import Embeddings
from lifemem_local.models.hardware import choose_backend
from lifemem_local.models.language_model import LanguageModel, load_language_model
from lifemem_local.prompts import ChatTokenizer
from lifemem_local.storage.database import Store
from lifemem_local.storage.runs import load_stored_settings
lazy from lifemem_local.training.backend import Backend, load_backend

# Increment it whenever the same examples and settings would train different weights.
TRAINER_VERSION = 1
FIRST_BACKEND_KEY = "first_backend"


class ModelRuntime:
    def __init__(self, store: Store, settings: Settings, progress: Progress) -> None:
        self.store = store
        self.settings = settings
        self.progress = progress
        self.run_directory = store.path.parent
        self._embeddings: dict[str, Embeddings] = {}

    def get_embeddings(self, encoder_name: str | None = None) -> Embeddings:
        """Return the embeddings of `encoder_name`, by default `memory.encoder`."""
        name = encoder_name or self.settings.memory.encoder
        if name not in self._embeddings:
            self._embeddings[name] = Embeddings(self.store, name, self.progress)
        return self._embeddings[name]

    @cached_property
    def model(self) -> LanguageModel:
        return load_language_model(self.settings.model.name, self.progress)

    @cached_property
    def chat(self) -> ChatTokenizer:
        return ChatTokenizer(self.model)

    @cached_property
    def server(self) -> Server:
        return Server(self.model, self.settings.model, self.run_directory, self.progress)

    @cached_property
    def backend(self) -> Backend:
        settings = self.settings.model
        return load_backend(self.model, settings.backend, self.progress, settings.gpu)

    @cached_property
    def trainer_tag(self) -> tuple[object, ...]:
        """The trainer version and back end, for the cache key of anything trained.

        Format 1 put neither in its keys. To keep those keys valid, the tag is empty for version 1
        on the first back end that the run directory used.
        """
        tag = TRAINER_VERSION, choose_backend(self.settings.model.backend)
        return () if tag == (1, self._get_first_backend()) else tag

    def record_first_backend(self) -> None:
        """Call before a run, which may replace the stored `model.backend`."""
        self.store.set_metadata(FIRST_BACKEND_KEY, self._get_first_backend())

    def _get_first_backend(self) -> str:
        if recorded_backend := self.store.get_metadata(FIRST_BACKEND_KEY):
            return recorded_backend
        has_settings = self.store.get_metadata("settings") is not None
        settings = load_stored_settings(self.store) if has_settings else self.settings
        return choose_backend(settings.model.backend)

    def close(self) -> None:
        if "server" in self.__dict__:
            self.server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
