"""The ops. Each module states a contract, allocates the outputs and launches a kernel."""
