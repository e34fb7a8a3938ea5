"""The flags that belong to a launch of several processes."""

import re

from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Settings, setting


class ClusterSettings(Settings):
    """These belong to a launch and not to the run, so a run does not save them."""

    detect_cluster: bool = setting(
        False, "Let JAX find the other hosts: on TPU VMs, GKE or Slurm.", may_change=True
    )
    coordinator_address: str = setting("", "Or else, process 0's HOST:PORT.", may_change=True)
    num_processes: int = setting(1, "How many processes run.", at_least=1, may_change=True)
    process_id: int = setting(0, "This process's number, from 0.", at_least=0, may_change=True)
    peer_timeout: int = setting(
        100, "Seconds of silence after which a process is lost.", at_least=2, may_change=True
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.process_id >= self.num_processes:
            raise UserError("--process_id counts from 0, and must be below --num_processes.")
        if self.num_processes > 1 and not re.fullmatch(r".+:\d{1,5}", self.coordinator_address):
            raise UserError("--num_processes needs --coordinator_address=HOST:PORT, of process 0.")
