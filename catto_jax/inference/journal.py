"""The store, under the name that its remaining users know."""

from pathlib import Path

from catto_jax.store import Store


class Journal(Store):
    def __init__(self, path: Path | None) -> None:
        super().__init__(path and path.with_suffix(".store"))
        self._journal = path

    @property
    def is_kept(self) -> bool:
        return bool(self._journal and self._journal.exists())

    @classmethod
    def beside(cls, output: Path | None) -> "Journal":
        return cls(output and output.with_name(f"{output.name}.journal"))
