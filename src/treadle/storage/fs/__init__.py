"""Files and objects: the same few operations on a disk and in an object store."""
