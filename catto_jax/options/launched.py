"""The flags of commands that many processes can run together: their own, and the cluster's."""

import dataclasses

from catto_jax.options.inference import GenerateOptions, ScoreOptions
from catto_jax.options.table import TableOptions
from catto_jax.options.training import ClusterOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchedScore(ClusterOptions, ScoreOptions):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchedGenerate(ClusterOptions, GenerateOptions):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchedTable(ClusterOptions, TableOptions):
    pass
