"""A run's training pairs: all tokenised at the start or, if they are many, streamed."""

from collections.abc import Sequence

import jax

from catto_jax.data.examples import usable_pairs
from catto_jax.data.order import Order
from catto_jax.data.packing import Example, fingerprint
from catto_jax.data.readers.sources import Records, read_records
from catto_jax.data.streaming import MANY, StreamedExamples, StreamedRecords
from catto_jax.inference.batching import TRIAL_GROUPS
from catto_jax.inference.language_model import LanguageModel
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store
from catto_jax.training.folder import Record
from catto_jax.training.settings import TrainSettings
from catto_jax.training.stages import Schedule

_STREAMED = "streamed:"  # Opens the fingerprint of such a run's tokens.
_MOST_SLOTS = 4096  # That `auto` gives a row for a pair which the data may not hold.


def training_records(settings: TrainSettings, schedule: Schedule, old: Record | None) -> Records:
    """A run that has begun is read as it was, since the two ways give other updates."""
    source, way = settings.train_data, settings.stream
    if old:
        way = "always" if str(old.fingerprints.get("tokens")).startswith(_STREAMED) else "never"
    slots = 2 * settings.max_length - 1  # Any row may be the longest, since none is tokenised yet.
    if way == "auto" and slots > (settings.row_length or _MOST_SLOTS):
        way = "never"
    if way == "always" and 0 < settings.row_length < slots:
        raise UserError(
            f"Streamed rows must fit any pair within `max_length`, which takes {slots} slots. "
            "Raise `row_length`, or leave it out."
        )
    needs_all = settings.held_out_share or settings.cache_states or len(schedule.stages) > 1
    least = MANY if way == "auto" else 1
    can_stream = way != "never" and not needs_all
    if can_stream and (found := StreamedRecords.of(source, settings, least, schedule.columns)):
        return found
    if way == "always":
        raise UserError(
            f"{source} cannot be streamed. That takes pairs in one JSON Lines, Parquet or Arrow "
            "file or in a data set, and no `held_out_share`, `cache_states` or `rcft_steps`."
        )
    return read_records(source, settings, numbers=schedule.columns)


class Feed:
    """The pairs' `order`, their `fingerprint`, and a `tally` that grows as rows are streamed."""

    def __init__(
        self,
        records: Records,
        model: LanguageModel,
        limit: int,
        store: Store,
        settings: TrainSettings,
    ) -> None:
        pairs: Sequence[Example]
        if isinstance(records, StreamedRecords):
            records.check(store)
            pairs = streamed = StreamedExamples(records, model.encoder, limit, model.check_tokens)
            self.tally, self.fingerprint = streamed.tally, _STREAMED + streamed.fingerprint
        else:
            if jax.process_count() > 1:  # Each tokenises a share, so all must hold the same text.
                numbers = [record.numbers for record in records]
                hosts.require_alike({"The training data's hash": files.digest(records, numbers)})
            pairs, self.tally = usable_pairs(
                str(settings.train_data), records, model.encoder, limit, store, settings.seed
            )
            model.check_tokens(pairs)
            self.fingerprint = fingerprint(pairs)
        self.order = Order(pairs, settings.batch_size, settings.seed if settings.shuffle else None)
        self.streams = isinstance(records, StreamedRecords)

    def groups(self) -> list[list[Example]]:
        """Updates whose shape fits every pair, however long the run is."""
        pairs, steps = self.order.examples, range(1, self.order.steps_to_see_all + 1)
        if isinstance(pairs, StreamedExamples):
            return [*map(self.order.batch, steps[:TRIAL_GROUPS]), [pairs.longest]]
        return list(map(self.order.batch, steps))
