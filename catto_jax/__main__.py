"""`python -m catto_jax` is `catto`."""

import sys

from catto_jax.cli.main import main

sys.exit(main())
