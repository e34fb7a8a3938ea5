"""Many runs as one job: sweeps and the quickstart."""
