"""Runners, which run blocks of envs in this process or in worker processes.

The scheduler posts one job at a time to a runner, and polls the runner for the outcome. A runner
owns its process and enforces its timeouts. The engine decides what a failure leads to.
"""
