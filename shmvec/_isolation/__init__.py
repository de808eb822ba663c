"""Giving each env the program as it was, and a part of it that no other env can touch.

A worker is a copy of the trainer where a fork is safe (origin.py). Elsewhere it starts afresh, and
is brought up to date (program.py). Envs that share a worker each get a copy of what they can reach
(packer.py).
"""
