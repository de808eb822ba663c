"""What shmvec patches in other libraries, and what it uses of their private names.

Each library has one file, which is the first place to look when a new version of it breaks shmvec.
"""
