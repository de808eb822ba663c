"""`python -m shmvec.bench`: how fast shmvec steps an env, beside its peers and the limit."""
