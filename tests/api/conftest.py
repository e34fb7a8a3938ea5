import jax
import pytest

import catto_jax
from catto_jax.training import step


@pytest.fixture(scope="session")
def loaded(model):
    return catto_jax.load(model(), dtype="float32")


@pytest.fixture
def quick(run_flags):
    """The keywords of the run that `run_flags` describes, which shares its compiled code."""
    apart = ("model", "train_data", "output_dir", "dtype")
    return {name: value for name, value in run_flags.items() if name not in apart}


@pytest.fixture
def compiles():
    """The number of times that the update has been compiled since the test began."""
    names = []

    def note(event, seconds, **details):
        names.append(event.endswith("backend_compile_duration") and details["fun_name"])

    step.compiled_gradients.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(note)
    yield lambda: names.count("jit(accumulate)")
    jax.monitoring.unregister_event_duration_listener(note)
