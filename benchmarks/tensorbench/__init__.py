"""Measures how fast the Python package gpufs saves and loads tensors, beside its peers.

A *work* is a job, such as loading a model from tmpfs. A *peer* is a program that does it, and gpufs counts as one.
gpufs works on a fresh mount. The other peers get uncompressed files on the filesystem that holds the mount's store.

The same rules hold for all peers. Each first handles a small file, so that one-time costs are not timed. A save includes
fsync. A load follows dropped caches and an emptied GPU allocator, and its result is compared with the source afterwards.
"""
