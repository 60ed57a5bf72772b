"""Makes the manual's tables from the run that is stored in docs/run."""
