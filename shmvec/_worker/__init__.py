"""The worker side: build, step and autoreset a block of envs."""
