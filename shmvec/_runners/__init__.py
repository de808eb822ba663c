"""Whoever runs blocks of envs: this process, worker processes, or workers on a cluster's nodes.

A runner is posted one job at a time, and is polled for its outcome. It owns its process and its
deadlines, and decides nothing else: what a failure leads to is the engine's affair.
"""
