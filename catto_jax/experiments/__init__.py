"""Many runs as one job: sweeps, tables of models by sets, and the quickstart."""
