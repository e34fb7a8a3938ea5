"""Joining the other processes of a launch."""

import logging
from typing import Any

import jax

from catto_jax.cli import process
from catto_jax.cli.commands import Command, Keywords
from catto_jax.cli.settings import ClusterSettings
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import LostProcess, UserError, first_line
from catto_jax.runtime.settings import declared


class NotJoined(UserError):
    """The others may be there at the next start, so a launcher tries again."""

    exit_code = LostProcess.exit_code


def run_together(command: Command, keywords: Keywords, cluster: ClusterSettings) -> dict[str, Any]:
    """Joins the other processes, all with the same flags. Only the leader gets the result."""
    process.return_compiler_memory()
    if cluster.detect_cluster or cluster.num_processes > 1:
        _connect(cluster)
    if not hosts.is_leader():
        logging.getLogger("catto_jax").setLevel(logging.WARNING)
    try:
        defaults = {name: each.default for name, each in declared(command.settings).items()}
        # An endpoint's address may hold a password, so no message shows it.
        flags = defaults | keywords | cluster.recorded() | {"process_id": None, "base_url": None}
        hosts.require_alike({f"--{name}": value for name, value in flags.items()})
        result = command.run(keywords)
    except (RuntimeError, ValueError, TimeoutError) as error:
        if not hosts.means_lost(error):
            raise
        raise LostProcess(
            f"Lost touch with another process ({first_line(error)[-200:]}). What was saved "
            "is intact: start all the processes again to resume."
        ) from None
    return result if hosts.is_leader() else {}


def _connect(cluster: ClusterSettings) -> None:
    # Its handler would swallow SIGTERM. The training loop has its own.
    jax.config.update("jax_enable_preemption_service", False)
    given: dict[str, Any] = {}
    if not cluster.detect_cluster:
        address = cluster.coordinator_address
        given = {
            "coordinator_address": address,
            "coordinator_bind_address": address
            if address.startswith(("127.", "localhost"))
            else None,
            "num_processes": cluster.num_processes,
            "process_id": cluster.process_id,
            "cluster_detection_method": "deactivate",  # Detection asks a cloud's metadata server.
        }
    try:
        jax.distributed.initialize(
            **given,
            initialization_timeout=3 * cluster.peer_timeout,
            heartbeat_timeout_seconds=cluster.peer_timeout,
            shutdown_timeout_seconds=cluster.peer_timeout,
        )
    except ValueError as error:
        raise UserError(
            f"Found no cluster ({first_line(error)}) Give --coordinator_address, --num_processes "
            "and --process_id in place of --detect_cluster."
        ) from None
    except (RuntimeError, OSError) as error:  # After a pre-emption, DNS may not know a host yet.
        raise NotJoined(
            f"Could not join the other processes ({first_line(error)[-200:]}). Start them all "
            "again. If this repeats, check the coordinator's address and the network."
        ) from None
