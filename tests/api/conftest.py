import pytest

import catto_jax


@pytest.fixture(scope="session")
def loaded(model):
    return catto_jax.load(model(), dtype="float32")


@pytest.fixture
def quick(run_flags):
    """The keywords of the run that `run_flags` describes, which shares its compiled code."""
    apart = ("model", "train_data", "output_dir", "dtype")
    return {name: value for name, value in run_flags.items() if name not in apart}
