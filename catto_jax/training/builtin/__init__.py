"""The terms that settings ask for by name. The rest of training knows only terms and stages."""
