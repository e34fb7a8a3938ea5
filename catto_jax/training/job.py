"""From flags to a checked job. The quick checks come first, so a mistake costs no waiting."""

import dataclasses
import math
from pathlib import Path
from typing import cast

import jax

from catto_jax.data.examples import answer_of, usable_pairs
from catto_jax.data.order import Order
from catto_jax.data.packing import Shape, fingerprint
from catto_jax.data.readers.sources import Records, check_ids, read_records
from catto_jax.data.records import Question
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.loading import Opened, open_model
from catto_jax.methods.rcft import rcft
from catto_jax.models.hub import ModelFiles
from catto_jax.models.sharding import device_bytes
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import check_weights
from catto_jax.options import ClusterOptions, TrainOptions
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.eval_sets import EvalSet, named_sources, prepare_set
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.memory import needs_remat
from catto_jax.training.schedule import first_stage


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What the flags name, read and checked but not yet tokenised."""

    records: Records
    held_out: dict[str, tuple[str, Records]]
    policy: Opened
    reference: ModelFiles


@dataclasses.dataclass(frozen=True)
class Job:
    record: Record
    policy: Opened
    reference: ModelFiles
    spec: ModelSpec
    shape: Shape
    order: Order
    eval_sets: list[EvalSet]
    rcft: rcft.Questions | None
    cache: Path
    notes: list[str]

    @property
    def reference_spec(self) -> ModelSpec:
        return dataclasses.replace(
            self.policy.spec,
            architecture=self.reference.architecture,
            attention=self.spec.attention,
            trunk_layers=self.spec.trunk_layers if self.starts_as_reference else 0,
        )

    @property
    def starts_as_reference(self) -> bool:
        return self.reference.fingerprint == self.policy.source.fingerprint


def read_inputs(options: TrainOptions) -> Inputs:
    records = read_records(options.train_data, options)
    sources = named_sources(options.eval_data)
    held_out = {name: (source, read_records(source, options)) for name, source in sources.items()}
    if options.rcft_steps and not isinstance(records[0], Question):
        raise UserError(f"{records[0].where}: RCFT needs questions with options, not pairs.")
    for each in (records, *(rows for _, rows in held_out.values())):
        for question in each if isinstance(each[0], Question) else ():
            answer_of(cast(Question, question))
    for _, rows in held_out.values():
        check_ids(rows if isinstance(rows[0], Question) else ())  # They go into predictions.
    policy = open_model(options, options.max_length)
    reference = policy.source
    if options.reference_model:
        reference = policy.open_partner(options.reference_model, "reference_model", options.mesh)
    with_lora(policy.spec, options)
    if options.cache_states and jax.process_count() > 1:
        raise UserError("--cache_states is for runs of one process. Leave it out.")
    return Inputs(records, held_out, policy, reference)


def prepare_job(
    options: TrainOptions, inputs: Inputs, folder: RunFolder, old: Record | None
) -> Job:
    policy, reference = inputs.policy, inputs.reference
    resolved = dataclasses.asdict(ClusterOptions()) | _absolute_paths(options)
    options = dataclasses.replace(options, dtype=policy.spec.dtype, **resolved)
    if old:
        folder.check_flags(old.options, options)

    cache = files.shared_path(options.cache_dir) if options.cache_dir else folder.path / "cache"
    limit = policy.spec.max_length
    if jax.process_count() > 1:  # Each tokenises a share, so all must hold the same text.
        hosts.require_alike({"The training data's hash": files.digest(inputs.records)})
    pairs, tally = usable_pairs(
        options.train_data, inputs.records, policy.encoder, limit, cache, options.seed
    )
    eval_sets = [
        prepare_set(name, source, records, policy.encoder, limit, cache)
        for name, (source, records) in inputs.held_out.items()
    ]
    for examples in (pairs, *(each.examples for each in eval_sets)):
        policy.check_tokens(examples)

    steps = options.max_steps or math.ceil(
        options.num_train_epochs * len(pairs) / options.batch_size
    )
    options = dataclasses.replace(options, max_steps=steps)
    order = Order(pairs, options.batch_size, options.seed if options.shuffle else None)
    # A whole epoch, so that the shape fits every pair and does not depend on the run's length.
    groups = [order.batch(step + 1) for step in range(order.steps_to_see_all)]
    shape = choose_shape(policy.spec, groups, options.row_length)
    spec = with_lora(policy.spec, options)
    remat = options.remat == "always"
    if options.remat == "auto":
        remat = any(hosts.gather(needs_remat(spec, shape, device_bytes())))

    fingerprints = {
        "model": policy.source.fingerprint,
        "reference": reference.fingerprint,
        "tokens": fingerprint(pairs),
    }
    held_out = {f"The set {each.name}'s hash": each.fingerprint for each in eval_sets}
    hosts.require_alike(
        held_out | {"The config's hash": fingerprints["model"], "--dtype": spec.dtype}
    )
    job = Job(
        record=Record(options, fingerprints),
        policy=policy,
        reference=reference,
        spec=dataclasses.replace(spec, remat=remat),
        shape=shape,
        order=order,
        eval_sets=eval_sets,
        rcft=rcft.questions(inputs.records, pairs, policy.encoder, cache)
        if options.rcft_steps
        else None,
        cache=cache,
        notes=[str(tally), *(str(each.tally) for each in eval_sets), *_warnings(options)],
    )
    check_weights(policy.source, policy.spec)
    check_weights(reference, job.reference_spec)
    if old:
        folder.check_resume(old, job.record)
    return job


def with_lora(spec: ModelSpec, options: TrainOptions) -> ModelSpec:
    layers = spec.architecture.layers
    if options.lora_layers > layers:
        raise UserError(f"--lora_layers={options.lora_layers}: the model has {layers}. Lower it.")
    return dataclasses.replace(
        spec,
        lora_rank=options.lora_rank,
        lora_alpha=options.lora_alpha,
        trunk_layers=layers - (options.lora_layers or layers),
    )


def _absolute_paths(options: TrainOptions) -> dict:
    """So that the saved flags work from any folder. Hub names stay as they are."""

    def absolute(source: str) -> str:
        path = files.local_path(source)
        local = source and (
            path.exists() or files.local_path(source.rpartition(":")[0] or source).exists()
        )
        return str(path.absolute()) if local else source

    inputs = ("model", "tokenizer", "reference_model", "train_data")
    outputs = [name for name in ("output_dir", "cache_dir") if getattr(options, name)]
    sets = named_sources(options.eval_data)
    return {
        **{name: absolute(getattr(options, name)) for name in inputs},
        **{name: str(files.shared_path(getattr(options, name)).absolute()) for name in outputs},
        "eval_data": tuple(f"{name}={absolute(source)}" for name, source in sets.items()),
    }


def _warnings(options: TrainOptions) -> list[str]:
    stages = {"the run": first_stage(options), "RCFT's stage": options.rcft_steps}
    return [
        f"The warm-up ({options.warmup_steps} updates) outlasts {name} ({steps}), so "
        "the learning rate never reaches --learning_rate. --warmup_steps shortens it."
        for name, steps in stages.items()
        if 0 < steps <= options.warmup_steps
    ]
