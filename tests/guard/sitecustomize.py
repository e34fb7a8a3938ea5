"""Python runs this at start in each child process of the tests, as its folder is on PYTHONPATH."""

import network_guard

network_guard.install()
