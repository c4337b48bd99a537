"""How a detector turns texts into points."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kdist._core.storage import JsonObject
from kdist.drift.encoders import Encoded
from kdist.text.blocks import as_texts
from kdist.text.scoring import Scorer


@dataclass(frozen=True)
class TextEncoder:
    """Encodes texts as `embed_texts` does, under settings that the reference has fixed."""

    scorer: Scorer
    dim: int
    summary = "embedded as texts"

    @classmethod
    def fit(cls, reference: Any, dim: int = 512, **options: Any) -> tuple[TextEncoder, np.ndarray]:
        """Return the encoder, with the `options` of `embed_texts`, and the reference's points."""
        texts = as_texts(reference, "reference")
        encoder = cls(Scorer(**options).fit(texts), dim)
        points = encoder.encode(texts, "reference").points
        encoder.scorer.coverage.warn()
        return encoder, points

    @property
    def columns(self) -> list[tuple[Any, int]]:
        return []

    def encode(self, rows: Any, name: str) -> Encoded:
        return Encoded(self.scorer.embed(as_texts(rows, name), self.dim, key=0), [], {})

    def export(self) -> tuple[JsonObject, dict[str, np.ndarray]]:
        return {"type": "texts", "dim": int(self.dim), "scorer": self.scorer.get_settings()}, {}

    @classmethod
    def restore(cls, settings: JsonObject, vectors: Any) -> TextEncoder:
        """Return the encoder that gave these `settings`. `vectors` replaces those they name."""
        return cls(Scorer.from_settings(settings["scorer"], vectors), settings["dim"])
