"""`python -m shmvec.bench` times shmvec on an env, beside other vector envs."""
