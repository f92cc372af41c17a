"""Protobuf messages, in a pool of our own.

The default pool is shared by the process, where `tritonclient` defines `inference` and MediaPipe
defines `mediapipe` too. `make protos` compiles each `.proto` file here to a `.desc` file.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool


def load_pool(name: str) -> descriptor_pool.DescriptorPool:
    """A new pool with the messages of `NAME.proto` and of the files that it imports."""
    compiled = (files(__name__) / f"{name}.desc").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool
