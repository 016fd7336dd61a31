"""All input and output: shared memory, sockets and processes."""
