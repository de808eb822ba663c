"""The saver, which envs and trainings share.

It puts a state back into the objects of a program that has built them itself. `surroundings` finds
those objects and names each by its path, `contents` reads and fills them, and `pickling` writes all
the rest. `envs` saves an env whole, and `changes` saves only what has changed since some moment.
"""
